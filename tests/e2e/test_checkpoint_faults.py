"""Kills, full disks and damage never cost the checkpoint before, and never load as wrong weights."""

import io
import itertools
import json
import os
import pickle
import random
import resource
import shutil
import signal
import time
from concurrent import futures
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.jobs import Job, assert_same
from support.models import Stack
from support.ranks import Pool, on_ranks

import zcompile
from zcompile.checkpoint import folder as folders
from zcompile.checkpoint import objects
from zcompile.errors import CheckpointError


def save_for_ever(folder):
    """Each checkpoint's weights all equal its `extra`."""
    model = zcompile.shard(Stack(4, 301))
    for number in itertools.count(zcompile.load_checkpoint(folder, model) + 1 if folders.candidates(folder) else 0):
        for param in model.parameters():
            param.data.fill_(number)
        zcompile.save_checkpoint(folder, model, extra=number, keep=1)
        if dist.get_rank() == 0:
            (folder / f"saved-{number}").touch()


@pytest.mark.rotated(3)
@pytest.mark.filterwarnings("error:Using the older")
def test_sigkill_at_random_moments(tmp_path):
    rng, model, newest = random.Random(0), Stack(4, 301), -1
    for _ in range(20):
        pool = Pool(2)
        try:
            pool.start(save_for_ever, folder=tmp_path)
            while not (tmp_path / f"saved-{newest + 1}").exists():
                assert (fault := pool.outcome(0, 0.005)).startswith("no answer"), fault
            time.sleep(rng.random() / 10)
            os.kill(rng.choice(pool.processes).pid, signal.SIGKILL)
            time.sleep(rng.random() / 20)
        finally:
            pool.close()
        newest = zcompile.load_checkpoint(tmp_path, model)
        assert newest >= max(int(path.name[6:]) for path in tmp_path.glob("saved-*"))
        assert all(param.eq(newest).all() for param in model.parameters())
        assert len(list(tmp_path.glob(".unfinished-*"))) <= 2


def test_the_other_ranks_name_one_that_is_killed_in_a_save(tmp_path):
    pool = Pool(2)
    try:
        pool.start(die_while_writing, folder=tmp_path)
        assert "saving a checkpoint, but rank 1 has exited or was killed" in pool.outcome(0, 60)
    finally:
        pool.close()


def die_while_writing(folder):
    with mock.patch.object(folders, "describe", (lambda *_: os._exit(1)) if dist.get_rank() else folders.describe):
        zcompile.save_checkpoint(folder, zcompile.shard(Stack()))


@pytest.mark.parametrize("background", [False, True])
@on_ranks(2)
def test_a_disk_that_takes_no_more(background, tmp_path):
    job = Job().train(1)
    expected, limits = job.state(), resource.getrlimit(resource.RLIMIT_FSIZE)
    job.save(tmp_path)
    job.train(1)
    write_file = zcompile.compat.storage.write_file

    def limited(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (24_000 if dist.get_rank() else limits[0], limits[1]))
        try:
            return write_file(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with (
        mock.patch.object(zcompile.compat.storage, "write_file", limited),
        pytest.raises(CheckpointError, match=r"failed on rank 1: .*File too large"),
    ):
        futures.wait([job.save(tmp_path, keep=1, background=background)])
        job.save(tmp_path / "a background save's error is raised by the next one")
    dist.barrier()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000001"]
    assert_same(job.load(tmp_path).state(), expected)


def flip(path, rng):
    data = bytearray(path.read_bytes())
    data[rng.choice([place for place, byte in enumerate(data) if byte not in b" \n"])] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


DAMAGE = {
    "flipped": flip,
    "truncated": lambda path, rng: os.truncate(path, rng.randrange(path.stat().st_size)),
    "missing": lambda path, rng: path.unlink(),
}


@pytest.mark.rotated(3)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("damage", DAMAGE)
@on_ranks(3)
def test_damage_to_any_file_is_refused_by_name_and_the_one_before_is_used(damage, tmp_path):
    job, rng = Job().train(1), random.Random(0)
    older = job.state()
    job.save(tmp_path)
    newest = job.train(1).save(tmp_path / "pristine")
    for name in sorted(path.name for path in newest.iterdir()):
        if job.rank == 0:
            shutil.copytree(newest, tmp_path / newest.name.replace("1", "2"), dirs_exist_ok=True)
            DAMAGE[damage](tmp_path / "checkpoint-000002" / name, rng)
        dist.barrier()
        before = job.train(1).state()
        with pytest.raises(CheckpointError, match=f"checkpoint-000002/{name}"):
            job.load(tmp_path / "checkpoint-000002")
        assert_same(job.state(), before)
        with pytest.warns(match=f"Using the older .*000001, because .*{name}"):
            assert_same(job.load(tmp_path).state(), older)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def reseal(checkpoint, **changes):
    manifest = json.loads((checkpoint / folders.MANIFEST).read_text())
    files = {name: folders.describe(checkpoint / name) for name in manifest["files"]}
    manifest = {"format": 1, "files": files} | changes
    (checkpoint / folders.MANIFEST).write_text(json.dumps(manifest | {"sha256": folders.seal(manifest)}))


@on_ranks(1)
def test_no_code_runs_from_the_files(tmp_path):
    model, sprung, stream = zcompile.shard(Stack()), tmp_path / "sprung", io.BytesIO()
    checkpoint = zcompile.save_checkpoint(tmp_path, model, extra=7)
    (checkpoint / ".metadata").write_bytes(pickle.dumps(Trap(sprung)))
    reseal(checkpoint)
    assert zcompile.load_checkpoint(checkpoint, model) == 7
    torch.save(Trap(sprung), stream)
    with mock.patch.object(objects, "to_bytes", lambda *_: stream.getvalue()):
        zcompile.save_checkpoint(tmp_path, model)
    with pytest.raises(CheckpointError, match="could run code"):
        zcompile.load_checkpoint(tmp_path, model)
    assert not sprung.exists()


@on_ranks(1)
def test_a_later_format_is_not_passed_over(tmp_path):
    model = zcompile.shard(Stack())
    zcompile.save_checkpoint(tmp_path, model)
    reseal(zcompile.save_checkpoint(tmp_path, model), format=2)
    with pytest.raises(CheckpointError, match="format 2, which needs a later release"):
        zcompile.load_checkpoint(tmp_path, model)


@on_ranks(2)
def test_ranks_that_read_their_own_copies_check_them_and_damage_does_not_count_as_kept(tmp_path):
    model, rank = zcompile.shard(Stack()), dist.get_rank()
    zcompile.save_checkpoint(tmp_path, model)
    newest = zcompile.save_checkpoint(tmp_path, model)
    own = shutil.copytree(newest, tmp_path / f"host{rank}")
    dist.barrier()
    for folder in (own, newest) if rank else ():
        flip(folder / "__1_0_0.distcp", random.Random(0))
    with pytest.raises(CheckpointError, match="host1/__1_0_0"):
        zcompile.load_checkpoint(own, model)
    with pytest.warns(match="Using the older"):
        zcompile.load_checkpoint(tmp_path, model)
    zcompile.save_checkpoint(tmp_path, model, keep=2)
    assert (tmp_path / "checkpoint-000001").exists()
