"""What is read from the environment: the rank, its GPU, and the interface to listen on."""

import os
import socket
import subprocess
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

from zcompile.comm import launchers
from zcompile.control import address
from zcompile.errors import ShardingError
from zcompile.launch import ssh
from zcompile.launch.node import cause_among

SRUN = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "9", "SLURM_LOCALID": "2"}
MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1)),
        (SRUN | MASTER, (9, 16)),
        (SRUN | {"RANK": "1", "WORLD_SIZE": "2"}, (1, 2)),  # torchrun under srun
        (SRUN | {"WORLD_SIZE": "16"}, (9, 16)),
        (SRUN | {"WORLD_SIZE": "16", "OMPI_COMM_WORLD_RANK": "4"}, (4, 16)),
        ({"SLURM_NTASKS": "16", "SLURM_PROCID": "0"}, (0, 1)),  # a batch script
        (SRUN | {"SLURM_PTY_PORT": "1"}, (0, 1)),
    ],
)
def test_the_rank_and_the_world(variables, expected):
    with mock.patch.dict(os.environ, variables, clear=True):
        assert launchers.rank_and_world(needs_address=True) == expected


def test_tasks_of_srun_do_not_train_alone_in_silence():
    with mock.patch.dict(os.environ, SRUN, clear=True), pytest.raises(ShardingError, match=r"16 tasks.*MASTER_ADDR"):
        launchers.rank_and_world(needs_address=True)


@pytest.mark.parametrize(
    ("variables", "gpus", "expected"),
    [
        ({"LOCAL_RANK": "3"} | SRUN, 4, 3),
        (SRUN, 4, 2),
        (SRUN, 1, 0),  # --gpus-per-task=1
        ({"OMPI_COMM_WORLD_RANK": "9", "OMPI_COMM_WORLD_LOCAL_RANK": "3"}, 4, 3),
        ({"SLURM_LOCALID": "0", "OMPI_COMM_WORLD_LOCAL_RANK": "3"}, 4, 3),  # mpirun inside sbatch
        ({"SLURM_LOCALID": "0", "MPI_LOCALRANKID": "1"}, 4, 1),
        (SRUN, 2, 0),
        (SRUN | {"WORLD_SIZE": "1"}, 4, 2),
        ({"RANK": "9"}, 4, 0),
    ],
)
def test_the_gpu_of_a_rank(variables, gpus, expected):
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.multiple(torch.cuda, device_count=lambda: gpus, current_device=lambda: 0),
    ):
        assert launchers.own_gpu().index == expected


@pytest.fixture
def interfaces():
    addresses = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth10": "10.0.1.1", "eth1": "10.0.0.1", "ib0": "10.1.0.1"}
    found = {name: [SimpleNamespace(family=socket.AF_INET, address=value)] for name, value in addresses.items()}
    with (
        mock.patch.object(psutil, "net_if_addrs", lambda: found),
        mock.patch.object(address, "_routed", lambda: "10.1.0.1"),
    ):
        yield


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("eth", "10.0.1.1"),
        ("=eth1", "10.0.0.1"),
        ("bond,eth1", "10.0.1.1"),
        ("^docker", "10.1.0.1"),
        ("^=docker0,ib0,eth10", "10.0.0.1"),
        ("lo", "127.0.0.1"),
        ("", "10.1.0.1"),
    ],
)
def test_nccls_interface_is_followed_between_hosts_with_gpus(patterns, expected, interfaces):
    with mock.patch.dict(os.environ, {"NCCL_SOCKET_IFNAME": patterns}, clear=True):
        assert address.own_address(one_host=False, on_gpu=True) == expected
        assert address.own_address(one_host=False, on_gpu=False) == "10.1.0.1"
        assert address.own_address(one_host=True, on_gpu=True) == "127.0.0.1"
        os.environ["GLOO_SOCKET_IFNAME"] = "docker0"
        assert address.own_address(one_host=False, on_gpu=True) == "172.17.0.1"


@pytest.mark.parametrize("name", ["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"])
def test_an_interface_that_is_not_there_is_named(name, interfaces):
    with mock.patch.dict(os.environ, {name: "bond0"}, clear=True), pytest.raises(ValueError, match=f"{name}.*bond0"):
        address.own_address(one_host=False, on_gpu=True)


@pytest.mark.parametrize(
    ("addresses", "expected"),
    [
        ({"docker0": "172.17.0.1", "eth0": "10.0.0.1", "ib0": "10.1.0.1"}, "10.1.0.1"),
        ({"docker0": "172.17.0.1", "usb0": "169.254.3.1", "eth0": "10.0.0.1"}, "10.0.0.1"),
        ({"docker0": "172.17.0.1"}, "127.0.0.1"),
    ],
)
def test_a_host_whose_name_is_a_loopback_address_gives_other_hosts_a_real_one(addresses, expected):
    found = {name: [SimpleNamespace(family=socket.AF_INET, address=value)] for name, value in addresses.items()}
    with (
        mock.patch.dict(os.environ, {"MASTER_ADDR": "127.0.1.1"}, clear=True),
        mock.patch.multiple(psutil, net_if_addrs=lambda: found, net_if_stats=dict),
    ):
        assert address.own_address(one_host=False, on_gpu=True) == expected


@pytest.mark.parametrize(
    ("variables", "device", "expected"),
    [(SRUN, "cuda:2", 2), (SRUN, "cuda:0", 0), (SRUN, "cpu", 2), (SRUN | {"LOCAL_RANK": "3"}, "cuda:0", 3)],
)
def test_the_local_rank_that_scripts_move_their_inputs_to(variables, device, expected):
    with mock.patch.dict(os.environ, variables, clear=True):
        assert launchers.local_rank(torch.device(device)) == expected


@pytest.mark.parametrize(
    ("cores", "sharing", "on_gpu", "warns"),
    [(1, 1, False, True), (8, 8, True, True), (16, 8, True, False), (64, 64, False, False)],
)
def test_ranks_with_too_few_cores_are_told(cores, sharing, on_gpu, warns, caplog):
    with (
        mock.patch.dict(os.environ, {"LOCAL_WORLD_SIZE": str(sharing)}),
        mock.patch.multiple(os, create=True, sched_getaffinity=lambda _: range(cores), cpu_count=lambda: 64),
    ):
        launchers.warn_of_few_cores(on_gpu)
    assert ("--cpus-per-task" in caplog.text) is warns


def test_the_status_is_that_of_the_host_that_failed_and_not_of_one_that_was_then_stopped():
    stopped = subprocess.Popen(["sh", "-c", "cat; exit 15"], stdin=subprocess.PIPE)
    failed = subprocess.Popen(["sh", "-c", "exit 255"], stdin=subprocess.PIPE)
    failed.wait()
    assert cause_among(ssh._stop([stopped, failed])) == 255
