"""Checkpoints and exports in an S3 server, and on mounts that cannot rename."""

import contextlib
import errno
import io
import itertools
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from support import preempted
from support.jobs import Awkward, Job, assert_same
from support.models import Stack, llama
from support.ranks import TESTS, Pool, on_ranks, run_on, run_script

import zcompile
from zcompile import cli, files, progress
from zcompile.checkpoint import safetensors, writing
from zcompile.errors import CheckpointError
from zcompile.integrations.lightning import ZCompileFabricStrategy
from zcompile.stores.urls import Url


def _save(bucket):
    with bucket.configured():
        job = Job(noisy=False)
        for _ in range(3):
            url = job.train(1).save(f"{bucket.url}/a [run]/", keep=2, background=job.done == 2)
        assert url == f"{bucket.url}/a [run]/checkpoint-000003"


def _resume(bucket):
    with bucket.configured():
        job = Job(seed=5, noisy=False).load(f"{bucket.url}/a [run]").train(2)
    torch.testing.assert_close(job.state(), Job(noisy=False, path="whole").train(5).state(), rtol=1e-4, atol=1e-4)


def test_a_job_resumes_from_a_bucket_on_other_ranks_and_other_programs_read_it(bucket, tmp_path):
    run_on(2, _save, bucket=bucket)
    run_on(3, _resume, bucket=bucket)
    assert {name.partition("/")[0] for name in bucket.names("a [run]/")} == {"checkpoint-000002", "checkpoint-000003"}
    with bucket.configured():
        zcompile.load_checkpoint(f"{bucket.url}/a [run]", expected := Awkward(False))
        state = {"model": Awkward(False).state_dict()}
        dcp.load(state, checkpoint_id=f"{bucket.url}/a [run]/checkpoint-000003", no_dist=True)
        assert_same(state["model"], expected.state_dict())
        assert cli.main(["export", f"{bucket.url}/a [run]", f"{bucket.url}/out"]) == 0
        assert bucket.names("out/") == ["model.safetensors"]


@on_ranks(3)
def test_a_rank_moves_only_its_own_files_and_keeps_one_on_its_disk_while_it_saves(bucket, tmp_path):
    rank, moved, held = dist.get_rank(), [], []
    (scratch := tmp_path / str(rank)).mkdir()

    def noting(method):
        def call(url, *args):
            moved.append(url.name)
            held.append(len(list(scratch.rglob("*.distcp"))))
            return method(url, *args)

        return call

    model = zcompile.shard(Stack(4, 30))
    with (
        bucket.configured(),
        mock.patch.object(tempfile, "tempdir", str(scratch)),
        mock.patch.object(writing, "_FILE_BYTES", 1000),
        mock.patch.multiple(Url, upload=noting(Url.upload), download=noting(Url.download)),
    ):
        zcompile.save_checkpoint(bucket.url, model, extra=7)
        assert len(moved) > 2 and max(held) == 1
        uploads = len(moved)
        assert zcompile.load_checkpoint(bucket.url, model) == 7
    assert len(set(moved[uploads:])) == len(moved[uploads:]), "a file was downloaded twice"
    assert {name.split("_")[2] for name in moved if name.endswith(".distcp")} == {str(rank), "common"}
    assert not list(scratch.iterdir())


@on_ranks(2)
def test_export_the_engine_and_fabric_write_to_a_bucket(bucket, tmp_path):
    torch.manual_seed(0)
    config = {"train_batch_size": 2, "optimizer": {"type": "Adam"}, "compile": {"disable": True}}
    engine = zcompile.initialize(model=llama(), config=config)[0]
    expected = zcompile.full_state_dict(engine.module)
    with bucket.configured() as system:
        zcompile.export(engine.module, f"{bucket.url}/out")
        with mock.patch.object(safetensors, "FILE_BYTES", 4000):  # These files must replace the single one.
            assert zcompile.export(engine.module, f"{bucket.url}/out", dtype="float16") == f"{bucket.url}/out"
        names = bucket.names("out/")
        assert "model.safetensors" not in names and not [name for name in names if name.startswith(".")]
        system.get(f"{bucket.url}/out", own := f"{tmp_path}/{dist.get_rank()}", recursive=True)
        exported = transformers.AutoModelForCausalLM.from_pretrained(own).state_dict()
        assert_same(exported, {key: value.half() for key, value in expected.items()})

        assert engine.load_checkpoint(f"{bucket.url}/engine") == (None, None)
        engine.save_checkpoint(f"{bucket.url}/engine", "best", {"mine": 1})
        engine.save_16bit_model(f"{bucket.url}/engine", "weights.bin")
        engine.module.lm_head.weight.data.zero_()
        place, state = engine.load_checkpoint(f"{bucket.url}/engine")
        assert (place, state["mine"]) == (f"{bucket.url}/engine/best", 1)
        assert_same(zcompile.full_state_dict(engine.module), expected)
        assert_same(torch.load(io.BytesIO(system.cat_file(f"{bucket.url}/engine/weights.bin"))), expected)

        strategy = ZCompileFabricStrategy(compiler=None)
        with mock.patch.object(strategy, "broadcast", lambda path: path):
            strategy.save_checkpoint(f"{bucket.url}/fabric.ckpt", {"model": engine.module, "step": 3})
            assert strategy.load_checkpoint(f"{bucket.url}/fabric.ckpt", {"model": engine.module}) == {"step": 3}


def test_a_released_checkpoint_loads_from_a_bucket_and_damage_there_is_named(bucket):
    with bucket.configured() as system:
        system.put(str(TESTS / "fixtures/format-1"), f"{bucket.url}/old", recursive=True)
        assert cli.main(["export", f"{bucket.url}/old", f"{bucket.url}/out"]) == 0
        name = f"{bucket.url}/old/checkpoint-000001/__1_0_0.distcp"
        system.pipe_file(name, system.cat_file(name)[::-1])
        with pytest.raises(CheckpointError, match=f"{name} is damaged"):
            zcompile.load_checkpoint(f"{bucket.url}/old", Stack())


def test_a_background_save_to_a_bucket_finishes_after_the_script_has_ended(bucket, tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import sys, torch, zcompile\n"
        "zcompile.save_checkpoint(sys.argv[1], zcompile.shard(torch.nn.Linear(3, 3)), background=True)\n"
    )
    variables = {f"FSSPEC_S3_{key.upper()}": value for key, value in bucket.options.items()}
    done = run_script(script, bucket.url, variables=variables)
    assert done.returncode == 0, done.stderr
    assert "checkpoint-000001/manifest.json" in bucket.names()


# Kills and failures


@contextlib.contextmanager
def mounted_bucket():
    """Behave as Mountpoint for S3 does, which renames nothing. A folder's fsync fails too, as on some other mounts."""
    fsync = os.fsync

    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def sync_files(descriptor):
        if os.path.isdir(f"/dev/fd/{descriptor}"):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    with (
        mock.patch.multiple(os, rename=refuse, replace=refuse, fsync=sync_files),
        mock.patch.multiple(Path, rename=refuse, replace=refuse),
    ):
        yield


def place_of(kind, bucket, folder):
    return (bucket.url, bucket.configured) if kind == "s3" else (folder / "run", mounted_bucket)


def newest_in(place):
    """Each checkpoint's weights all equal its `extra`."""
    number = zcompile.load_checkpoint(place, model := Stack(4, 101))
    assert all(param.eq(number).all() for param in model.parameters())
    return number


def save_numbered(place, model, number):
    for param in model.parameters():
        param.data.fill_(number)
    return zcompile.save_checkpoint(place, model, extra=number, keep=1)


def save_for_ever(kind, bucket, folder, first):
    place, behaving = place_of(kind, bucket, folder)
    model = zcompile.shard(Stack(4, 101))
    with behaving():
        for number in itertools.count(first):
            began = time.monotonic()
            save_numbered(place, model, number)
            if dist.get_rank() == 0:
                (folder / f"saved-{number}").write_text(str(time.monotonic() - began))


@pytest.mark.filterwarnings("error:Using the older")
@pytest.mark.parametrize("kills", [2, pytest.param(30, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("kind", ["s3", "mount"])
def test_a_kill_at_a_random_moment_loses_nothing_that_was_committed(kind, kills, bucket, tmp_path):
    rng, newest = random.Random(0), -1
    place, behaving = place_of(kind, bucket, tmp_path)
    for _ in range(kills):
        pool = Pool(2)
        try:
            pool.start(save_for_ever, kind=kind, bucket=bucket, folder=tmp_path, first=newest + 1)
            while not (saved := tmp_path / f"saved-{newest + 2}").exists() or not saved.read_text():
                assert (fault := pool.outcome(0, 0.005)).startswith("no answer"), fault
            time.sleep(rng.random() * float(saved.read_text()))
            os.kill(rng.choice(pool.processes).pid, signal.SIGKILL)
            time.sleep(rng.random() / 20)
        finally:
            pool.close()
        with behaving():
            newest = newest_in(place)
        assert newest >= max(int(path.name[6:]) for path in tmp_path.glob("saved-*"))
    left = {name.partition("/")[0] for name in bucket.names()} if kind == "s3" else os.listdir(place)
    assert len(left) <= 4, "each save clears away what the kill before has left"


@pytest.mark.parametrize("failures", [4, pytest.param(30, marks=pytest.mark.exhaustive)])
@on_ranks(2)
def test_an_outage_at_any_request_loses_nothing_and_a_save_that_returns_is_committed(failures, bucket):
    import s3fs

    model, real, rng = zcompile.shard(Stack(4, 101)), s3fs.S3FileSystem._call_s3, random.Random(0)
    requests, outage, outcomes, newest = itertools.count(), range(0), set(), 0

    async def call(*args, **kwargs):
        if next(requests) in outage:
            raise ConnectionError("The store is out.")
        return await real(*args, **kwargs)

    with bucket.configured():
        save_numbered(bucket.url, model, 0)
        with mock.patch.object(s3fs.S3FileSystem, "_call_s3", call):
            save_numbered(bucket.url, model, 0)
        usual = torch.tensor(next(requests))
        dist.broadcast(usual, 0)
        for number in range(1, failures + 1):
            first = int(usual) * (number - 1) // failures
            length = rng.choice([1, 3, 1000])
            failing_rank = int(number % 5 == 2)
            first = rng.randrange(2) if failing_rank else first
            requests, outage = itertools.count(), range(first, first + length * (dist.get_rank() == failing_rank))
            with mock.patch.object(s3fs.S3FileSystem, "_call_s3", call):
                try:
                    save_numbered(bucket.url, model, number)
                    possible = [number]
                except CheckpointError as error:
                    assert "The store is out" in str(error)
                    possible = [newest, number]
            outcomes.add(len(possible))
            dist.barrier()
            newest = newest_in(bucket.url)
            assert newest in possible
            dist.barrier()
        assert outcomes == {1, 2}, "some outages must fail the save, and some only its clean-up"
        last = save_numbered(bucket.url, model, 0).rpartition("/")[2]
        assert {name.partition("/")[0] for name in bucket.names()} == {last}


@on_ranks(2)
def test_a_mount_that_cannot_rename_takes_checkpoints_exports_and_the_engines_files(tmp_path):
    engine = zcompile.initialize(model=Stack(), config={"train_batch_size": 2, "compile": {"disable": True}})[0]
    with mounted_bucket():
        for tag in ("first", "second"):
            engine.save_checkpoint(tmp_path, tag)
            zcompile.export(engine.module, tmp_path / "out")
        assert engine.load_checkpoint(tmp_path)[0] == str(tmp_path / "second")
    assert sorted(os.listdir(tmp_path)) == ["first", "latest", "out", "second"]
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]


@on_ranks(2)
def test_a_mount_that_renames_only_small_folders(tmp_path):
    model, rename = zcompile.shard(Stack(4, 101)), Path.rename

    def limited(source, target):
        if len(os.listdir(source)) > 2:
            raise OSError(errno.EMFILE, "Too many open files")
        return rename(source, target)

    with mock.patch.object(Path, "rename", limited):
        for number in range(2):
            save_numbered(tmp_path, model, number)
    assert os.listdir(tmp_path) == ["checkpoint-000002"] and newest_in(tmp_path) == 1


@on_ranks(2)
def test_lightning_on_such_a_mount_passes_over_a_killed_save(tmp_path):
    rename = Path.rename

    def limited(source, target):
        if os.listdir(source):
            raise OSError(errno.EMFILE, "Too many open files")
        return rename(source, target)

    unbroken = preempted.lightning_fit(tmp_path / "unbroken", 3, False)
    (tmp_path / "hpc_ckpt_1.ckpt/checkpoint-000001").mkdir(parents=True, exist_ok=True)
    with (
        mock.patch.object(Path, "rename", limited),
        mock.patch.object(preempted, "announce", lambda _: signal.raise_signal(signal.SIGTERM)),
    ):
        assert preempted.lightning_fit(tmp_path, 3, True)[0] == 1
    (tmp_path / "hpc_ckpt_4.ckpt/checkpoint-000001").mkdir(parents=True, exist_ok=True)
    with mock.patch.object(preempted, "announce") as announce:
        assert_same(preempted.lightning_fit(tmp_path, 3, True), unbroken)
    assert announce.call_count < 6


@pytest.mark.parametrize("killed_at", range(6))
def test_a_kill_while_a_folder_is_moved_by_copying_leaves_one_complete(killed_at, tmp_path):
    names = ["a", "state", "z"]
    (tmp_path / "from").mkdir()
    for name in names:
        (tmp_path / "from" / name).touch()
    actions = itertools.count()

    def until_killed(action):
        return lambda *args, **kwargs: sys.exit() if next(actions) == killed_at else action(*args, **kwargs)

    with (
        mounted_bucket(),
        mock.patch.object(shutil, "copyfile", until_killed(shutil.copyfile)),
        mock.patch.object(Path, "unlink", until_killed(os.unlink)),
        mock.patch.object(os, "unlink", until_killed(os.unlink)),
        pytest.raises(SystemExit),
    ):
        files.move_folder(tmp_path / "from", tmp_path / "to", "state")
    committed = [sorted(os.listdir(path.parent)) for path in tmp_path.glob("*/state")]
    assert committed and all(each == names for each in committed)


@on_ranks(1)
def test_a_url_with_brackets_is_no_pattern():
    model = zcompile.shard(Stack())
    for _ in range(2):
        zcompile.export(model, "memory://exports/lr[3]")
    assert [place.name for place in Url("memory://exports/lr[3]").glob("*")] == ["model.safetensors"]


@on_ranks(2)
def test_files_that_cannot_be_deleted_fail_no_save(tmp_path):
    model, busy = zcompile.shard(Stack(4, 101)), OSError(errno.EBUSY, "Device or resource busy")
    with mock.patch.object(os, "unlink", side_effect=busy), mock.patch.object(logging.Logger, "warning") as warning:
        for number in range(3):
            save_numbered(tmp_path, model, number)
    assert newest_in(tmp_path) == 2 and warning.called == (dist.get_rank() == 0)
    dist.barrier()
    save_numbered(tmp_path, model, 3)
    assert os.listdir(tmp_path) == ["checkpoint-000004"]


# URLs


@on_ranks(1)
def test_an_outage_is_not_taken_for_an_empty_folder_and_no_bucket_is_created(bucket):
    import s3fs

    model = zcompile.shard(Stack())
    with bucket.configured() as system:
        with pytest.raises(FileNotFoundError):
            zcompile.load_checkpoint(bucket.url, model)
        with pytest.raises(CheckpointError, match="bucket does not exist"):
            zcompile.save_checkpoint(f"{bucket.url}-typo/run", model)
        assert not system.exists(f"{bucket.url}-typo")
        zcompile.save_checkpoint(bucket.url, model)
        with (
            mock.patch.object(s3fs.S3FileSystem, "_call_s3", side_effect=PermissionError("Access Denied")),
            pytest.raises(CheckpointError, match="Access Denied"),
        ):
            zcompile.load_checkpoint(bucket.url, model)


class Quoting(fsspec.AbstractFileSystem):
    """This store's errors quote what it was given."""

    protocol = "quoting"

    def ls(self, path, **kwargs):
        raise RuntimeError(f"cannot list {path}")

    makedirs = ls


@pytest.mark.parametrize("url", [
    "me:hunter2@host/run", "me:hun/ter2@host/run", "hunter2@host", "host/run?sig=hunter2",
    "host:9000/run?user=a@b.com&sig=hunter2", "host:hunter2?hunter2@there/run",
])  # fmt: skip
@on_ranks(1)
def test_credentials_stay_out_of_errors(url):
    fsspec.register_implementation("quoting", Quoting, clobber=True)
    model = zcompile.shard(Stack())
    for place in (f"quoting://{url}", f"unknown://{url}", Path(f"quoting://{url}")):
        for call in (zcompile.save_checkpoint, zcompile.load_checkpoint, lambda a, b: zcompile.export(b, a)):
            with pytest.raises((CheckpointError, ValueError), match="host") as raised:
                call(place, model)
            assert "ter2" not in "".join(traceback.format_exception(raised.value))


@on_ranks(1)
def test_a_url_never_becomes_a_local_folder(tmp_path):
    model = zcompile.shard(Stack())
    with contextlib.chdir(tmp_path) if hasattr(contextlib, "chdir") else contextlib.nullcontext():
        assert zcompile.save_checkpoint(f"file://{tmp_path}/run", model) == tmp_path / "run/checkpoint-000001"
        zcompile.load_checkpoint(zcompile.save_checkpoint("memory://run", model, keep=1), model)
        with pytest.raises(ValueError, match="Pass it as a str"):
            zcompile.save_checkpoint(Path("s3://bucket/run"), model)
    assert os.listdir(tmp_path) == ["run"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@on_ranks(2)
def test_long_work_shows_progress_on_the_first_ranks_terminal_alone(tmp_path):
    model = zcompile.shard(Stack())
    for stream, delay in itertools.product((Terminal, io.StringIO), (0, 60)):
        with contextlib.redirect_stderr(shown := stream()), mock.patch.object(progress, "DELAY", delay):
            zcompile.load_checkpoint(zcompile.save_checkpoint(tmp_path, model), model)
            zcompile.export(model, tmp_path / "out")
        found = [word in shown.getvalue() for word in ("Saving", "Checking", "Loading", "Exporting")]
        assert found == [stream is Terminal and not delay and dist.get_rank() == 0] * 4
