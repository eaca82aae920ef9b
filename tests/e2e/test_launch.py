"""`zcompile launch`, on one host and on two that are made of network namespaces."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
from namespaces import INTERFACE, can_make_namespaces, two_hosts
from support.ranks import SECONDS, TESTS, environment_for, run_script

ARGUMENTS = ["--", "a  b", "", "$HOME", "$$", "${local_rank}", "it's", '"; touch x', "é\n*", "--num", "-epochs", "-h"]
FORWARDED = {"OMP_NUM_THREADS": "2", "CUDA_MODULE_LOADING": "EAGER", "TORCH_X": "1", "PYTORCH_X": "2"}
SCRIPT = """
import json, os, signal, sys, time
rank, mode = int(os.environ["RANK"]), os.environ["MODE"]
found = {"arguments": sys.argv[1:], "pid": os.getpid(), "variables": dict(os.environ)}
if mode == "save":  # The last rank takes longest, and the second never exits.
    def save(number, frame):
        time.sleep(2 * (rank == 2))
        open(f"saved{rank}-{signal.Signals(number).name}", "w").close()
        rank == 1 or sys.exit()
    signal.signal(signal.SIGTERM, save), signal.signal(signal.SIGUSR1, save)
if mode == "train":
    import torch, zcompile
    model = zcompile.shard(torch.nn.Linear(2, 5))
    model(torch.full([2], float(rank))).sum().backward()
    found["gradient"] = model.weight.grad.full_tensor().unique().tolist()
with open(f"rank{rank}.part", "w") as file:
    json.dump(found, file)
os.rename(f"rank{rank}.part", f"rank{rank}.json")
while mode in ("wait", "save") and not (rank == 2 and os.path.exists("fail")):
    time.sleep(0.1)
sys.exit(7 * (mode == "wait"))
"""
# As sshd does, it starts a shell elsewhere, in a bare environment, and only the connection ties the two together.
SSH = """#!/bin/sh
while [ "$1" != -- ]; do shift; done
case $2 in first) inside="{}";; second) inside="{}";; *) exit 255;; esac
cd /
exec $inside setsid --fork --wait env -i PATH="$PATH" PYTHONPATH="$PYTHONPATH" sh -c "$3"
"""
needs_hosts = pytest.mark.skipif(not can_make_namespaces(), reason="needs network namespaces")
one_or_two_hosts = pytest.mark.parametrize("remote", [False, pytest.param(True, marks=needs_hosts)])


@contextlib.contextmanager
def launched(
    folder,
    mode,
    remote,
    hostfile="first slots=2\nsecond slots=2",
    flags=("--exclude=second:0",),
    more=(),
    script=SCRIPT,
):
    """Three ranks."""
    (folder / "my job.py").write_text(script)
    variables = f"MODE={mode}\nPLACES=/x:$PATH\nTEXT=a 'b'; c\nGLOO_SOCKET_IFNAME={INTERFACE if remote else 'lo'}"
    (folder / ".deepspeed_env").write_text(variables)
    environment = environment_for("cpu") | {"HOME": str(folder), "NCCL_TEXT": "$PATH"} | FORWARDED
    environment["PATH"] = f"{folder}:{environment['PATH']}"
    with contextlib.ExitStack() as stack:
        if remote:
            hosts = stack.enter_context(two_hosts())
            (folder / "hosts").write_text(hostfile)
            (folder / "ssh").write_text(SSH.format(*(shlex.join(hosts.inside(host)) for host in (0, 1))))
            (folder / "ssh").chmod(0o755)
        flags = [*more, *(["--hostfile", "hosts", *flags] if remote else ["--num_gpus", "3"])]
        command = [sys.executable, "-m", "zcompile.cli", "launch", *flags, "my job.py", *ARGUMENTS]
        job = stack.enter_context(subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True))
        stack.callback(job.terminate)
        yield job


def reports(folder):
    paths, deadline = [folder / f"rank{rank}.json" for rank in range(3)], time.monotonic() + SECONDS
    while not all(path.exists() for path in paths) and time.monotonic() < deadline:
        time.sleep(0.1)
    return [json.loads(path.read_text()) for path in paths]


@pytest.mark.rotated(4)
@one_or_two_hosts
def test_ranks_train_and_get_their_arguments_as_typed(remote, tmp_path):
    with launched(tmp_path, "train", remote) as job:
        assert job.wait(SECONDS) == 0
    for found, local_rank, devices in zip(reports(tmp_path), [0, 1, 0 if remote else 2], ["0,1", "0,1", "1"]):
        variables = found["variables"]
        assert found["arguments"] == [f"--local_rank={local_rank}", *ARGUMENTS] and found["gradient"] == [1.0]
        assert (variables["TEXT"], variables["NCCL_TEXT"]) == ("a 'b'; c", "$PATH")
        assert FORWARDED.items() <= variables.items()
        assert variables["PLACES"] == f"/x:{variables['PATH']}"
        assert not remote or (variables["CUDA_VISIBLE_DEVICES"], variables["MASTER_ADDR"]) == (devices, "10.0.0.1")


@pytest.mark.rotated(3)
@pytest.mark.sampled(3)
@pytest.mark.parametrize("ending", ["failure", "interrupt"])
@one_or_two_hosts
def test_the_job_ends_with_the_right_status_and_leaves_no_process(remote, ending, tmp_path):
    with launched(tmp_path, "wait", remote) as job:
        ranks = [psutil.Process(found["pid"]) for found in reports(tmp_path)]
        agents = {rank.parent() for rank in ranks} - {psutil.Process(job.pid)}
        (tmp_path / "fail").touch() if ending == "failure" else os.killpg(job.pid, signal.SIGINT)
        assert job.wait(SECONDS) == (7 if ending == "failure" else 130)
        assert not [process for process in (*ranks, *agents) if process.is_running()]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda number: number.name)
@one_or_two_hosts
def test_a_stop_signal_reaches_every_rank_which_gets_time_to_save_and_is_not_restarted(remote, number, tmp_path):
    with launched(tmp_path, "save", remote, more=["--shutdown_timeout=5", "--max_restarts=1"]) as job:
        ranks = [psutil.Process(found["pid"]) for found in reports(tmp_path)]
        job.send_signal(number)
        assert job.wait(SECONDS) == 128 + number
        assert not any(map(_is_alive, ranks))
    assert sorted(path.name for path in tmp_path.glob("saved*")) == [f"saved{rank}-{number.name}" for rank in range(3)]
    assert [found["pid"] for found in reports(tmp_path)] == [rank.pid for rank in ranks]


# It runs the example, whose second rank dies in its third step. If the file `loses-host` exists, so does its agent.
DYING = f"""
import os, psutil, runpy, signal, sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
def die(optimizer, args, kwargs):
    if int(optimizer.state[optimizer.param_groups[0]["params"][0]]["step"]) == 3 and not os.path.exists("died"):
        if os.environ["RANK"] == "1":
            open("died", "w").close()
            if os.path.exists("loses-host"):
                psutil.Process().parent().kill()
            os.kill(os.getpid(), signal.SIGKILL)
register_optimizer_step_post_hook(die)
sys.argv[1:] = ["--steps=5", "--save=run", "--save-every=2", "--length=8", "--batch=1"]
torch.compiler.set_stance("force_eager")
open(f"started-{{os.getpid()}}-of-{{os.environ['WORLD_SIZE']}}", "w").close()
runpy.run_path({str(TESTS.parent / "examples/train.py")!r}, run_name="__main__")
"""


@pytest.mark.rotated(3)
@pytest.mark.parametrize(
    "lost",
    [
        "a rank",
        *(pytest.param(lost, marks=[needs_hosts, pytest.mark.exhaustive]) for lost in ("a remote rank", "a host")),
    ],
)
def test_the_example_goes_on_by_itself_after_a_loss(lost, tmp_path):
    if lost == "a host":
        (tmp_path / "loses-host").touch()
    more = ["--max_restarts=1", *["--min_nodes=1"] * (lost == "a host")]
    with launched(tmp_path, "", lost != "a rank", "first slots=1\nsecond slots=1", (), more, DYING) as job:
        assert job.wait(SECONDS) == 0
    worlds = sorted(path.name[-1] for path in tmp_path.glob("started-*"))
    assert worlds == {"a rank": ["3"] * 6, "a remote rank": ["2"] * 4, "a host": ["1", "2", "2"]}[lost]
    # The saves were at steps 2, 4 and 5. A job that had started afresh would have made one more.
    assert sorted(os.listdir(tmp_path / "run")) == ["checkpoint-000002", "checkpoint-000003"]


@pytest.mark.sampled(2)
@one_or_two_hosts
def test_ranks_do_not_outlive_a_killed_launcher(remote, tmp_path):
    with launched(tmp_path, "wait", remote) as job:
        ranks = [psutil.Process(found["pid"]) for found in reports(tmp_path)]
        os.killpg(job.pid, signal.SIGKILL)
        deadline = time.monotonic() + 60
        while any(map(_is_alive, ranks)):
            assert time.monotonic() < deadline
            time.sleep(0.1)


def _is_alive(process):
    """In a container, nobody may reap an orphan."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _is_agent(process, folder):
    return process.info["cwd"] == str(folder) and "zcompile.launch.node" in process.info["cmdline"]


@pytest.mark.rotated(3)
@needs_hosts
def test_a_host_that_cannot_be_reached_is_named(tmp_path, capfd):
    with launched(tmp_path, "wait", True, "first slots=1\nthird slots=1", ()) as job:
        assert job.wait(SECONDS) == 255
        assert not [process for process in psutil.process_iter(["cwd", "cmdline"]) if _is_agent(process, tmp_path)]
    assert "ssh to third failed" in capfd.readouterr().err


@pytest.mark.rotated(3)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["--module", "--no_python"])
def test_each_host_started_by_hand_with_logs_for_each_rank(kind, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\nother slots=1")
    (tmp_path / "job.py").write_text(
        f"#!{sys.executable}\nimport os, sys\nprint(os.environ['RANK'], os.environ['WORLD_SIZE'], sys.argv[1:])"
    )
    (tmp_path / "job.py").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = f"-q -H hosts --no_ssh --no_local_rank --master_port={probe.getsockname()[1]} {kind}".split()
    command = [sys.executable, "-m", "zcompile.cli", "launch", "--enable_each_rank_log=logs", *flags]
    script, environment = "job" if kind == "--module" else "./job.py", environment_for("cpu") | {"HOME": str(tmp_path)}
    jobs = [subprocess.Popen([*command, f"--node_rank={n}", script, "x"], cwd=tmp_path, env=environment) for n in "01"]
    assert [job.wait(SECONDS) for job in jobs] == [0, 0]
    assert sorted(path.read_text() for path in tmp_path.glob("logs/**/stdout.log")) == ["0 2 ['x']\n", "1 2 ['x']\n"]


@pytest.mark.rotated(3)
def test_torchrun_restarts_a_job_although_its_store_has_the_dead_ranks_addresses(tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import os, time, torch, zcompile\n"
        "rank, attempt = int(os.environ['RANK']), int(os.environ['TORCHELASTIC_RESTART_COUNT'])\n"
        "time.sleep(2 * (rank == attempt - 1))\n"
        "zcompile.shard(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()\n"
        "assert attempt == 2\n"
    )
    done = run_script(script, ranks=2, variables={"PET_MAX_RESTARTS": "2"})
    assert done.returncode == 0 and done.stderr.count("zcompile sharded") == 3, done.stderr
