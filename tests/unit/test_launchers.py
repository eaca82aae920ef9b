"""What is read from the environment: the rank, its GPU, and the interface to listen on."""

import os
import socket
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

from zcompile.comm import launchers
from zcompile.control import address
from zcompile.errors import ShardingError

SRUN = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "9", "SLURM_LOCALID": "2"}
MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1)),
        (SRUN | MASTER, (9, 16)),
        (SRUN | {"RANK": "1", "WORLD_SIZE": "2"}, (1, 2)),  # torchrun under srun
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
