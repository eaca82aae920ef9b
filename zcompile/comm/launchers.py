"""This module reads the process's place in the job from what its launcher has set."""

from __future__ import annotations

import os

import torch

from zcompile.errors import ShardingError
from zcompile.logs import log

# Slurm comes last, since the ranks that mpirun starts inside sbatch all inherit its variables as 0.
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def _first_set(names: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def rank_and_world(needs_address: bool) -> tuple[int, int]:
    """Return the rank and world size that torchrun or srun set. A missing rank is -1, which torch then reports."""
    environment = os.environ
    if "WORLD_SIZE" in environment:
        return _first_set(_RANKS, -1), int(environment["WORLD_SIZE"])
    # sbatch sets SLURM_NTASKS too, for a script that runs once. Under `srun --pty`, only the first task is a shell.
    tasks = 1 if "SLURM_PTY_PORT" in environment else int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1:
        return 0, 1
    if needs_address and (missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in environment]):
        raise ShardingError(
            f"srun started {tasks} tasks, which cannot find each other without {' and '.join(missing)}. Export the "
            "first node's name as MASTER_ADDR and a free port as MASTER_PORT, or WORLD_SIZE=1 to train each alone."
        )
    return int(environment["SLURM_PROCID"]), tasks


def own_gpu() -> torch.device:
    """Return the GPU that the script has chosen, or else the local rank's GPU.

    Each rank needs its own, because NCCL refuses two ranks on one GPU.
    """
    count = torch.cuda.device_count()
    if torch.cuda.current_device() or count == 1:
        return torch.device("cuda", torch.cuda.current_device())
    # A scheduler may show each task only its own GPUs, so a local rank that is not torchrun's wraps around.
    local = int(os.environ.get("LOCAL_RANK", _first_set(_LOCAL_RANKS, 0) % count))
    if local >= count:
        raise ShardingError(f"Local rank {local} has no GPU: this host has {count}. Start at most {count} ranks on it.")
    return torch.device("cuda", local)


def local_rank(device: torch.device | None = None) -> int:
    """Return the local rank.

    Scripts use it as a GPU index, so if LOCAL_RANK is not set and `device` is a GPU, return that GPU's index.
    """
    if "LOCAL_RANK" not in os.environ and device is not None and device.type == "cuda":
        return device.index
    return _first_set(_LOCAL_RANKS, 0)


def warn_of_few_cores(on_gpu: bool) -> None:
    """Warn if the rank has too few cores, as under Slurm's default of one.

    A CPU job that may use all of its host's cores gets no warning.
    """
    if not hasattr(os, "sched_getaffinity"):
        return
    cores = len(os.sched_getaffinity(0))
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if cores < 2 * sharing and (on_gpu or cores < (os.cpu_count() or 0)):
        log.warning(
            "This rank may run on %d CPU core(s), which %d rank(s) share. Its training, autograd and communication "
            "threads need at least 2 of their own, or steps are slow. Under Slurm, raise --cpus-per-task.",
            cores,
            sharing,
        )
