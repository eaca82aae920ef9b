"""What the program that started this process says of its place in the job."""

from __future__ import annotations

import os

import torch

from zcompile.errors import ShardingError

_SCHEDULERS = ("SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")  # name the rank within its host


def rank_and_world(needs_address: bool) -> tuple[int, int]:
    """As torchrun or srun set them. A rank of -1 is for torch to find missing."""
    environment = os.environ
    if "WORLD_SIZE" in environment:
        return int(environment.get("RANK", -1)), int(environment["WORLD_SIZE"])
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
    """The GPU that the script has chosen, or else the one of its local rank. NCCL refuses two ranks on one."""
    count = torch.cuda.device_count()
    if torch.cuda.current_device() or count == 1:
        return torch.device("cuda", torch.cuda.current_device())
    # A scheduler may show each task only the GPUs that are its own.
    scheduled = next((int(os.environ[name]) % count for name in _SCHEDULERS if name in os.environ), 0)
    local = int(os.environ.get("LOCAL_RANK", scheduled))
    if local >= count:
        raise ShardingError(f"Local rank {local} has no GPU: this host has {count}. Start at most {count} ranks on it.")
    return torch.device("cuda", local)
