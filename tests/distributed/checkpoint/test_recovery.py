"""Checkpoints after Ctrl-C, on disks that hosts do not share, and beside a manifest that is no file."""

import os
import random
import shutil
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Stack
from support.ranks import on_ranks

import zcompile
from zcompile import interrupts
from zcompile.errors import CheckpointError


@pytest.mark.rotated(3)
@pytest.mark.parametrize("transport", ["collective", "shared_memory"])
@on_ranks(3)
def test_ranks_that_are_interrupted_anywhere_save_a_whole_step(transport, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    draw = random.Random(dist.get_rank())
    model = zcompile.shard(Stack(), transport=transport, timeout=30)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    try:
        for attempt in range(8):
            dist.barrier()
            try:
                threading.Timer(0.1 + 0.03 * draw.random(), os.kill, (os.getpid(), signal.SIGINT)).start()
                while True:
                    optimizer.zero_grad()
                    model(torch.randn(2, WIDTH)).sum().backward()
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                    optimizer.step()
            except KeyboardInterrupt:
                if attempt % 2:
                    optimizer.zero_grad()
                zcompile.save_checkpoint(tmp_path, model, optimizer, keep=1)
            steps = [None] * dist.get_world_size()
            dist.all_gather_object(steps, {state["step"].item() for state in optimizer.state.values()})
            assert len(set().union(*steps)) <= 1
            zcompile.load_checkpoint(tmp_path, resumed := Stack())
            torch.testing.assert_close(resumed.state_dict(), zcompile.full_state_dict(model), rtol=0, atol=0)
            dist.barrier()
            zcompile.load_checkpoint(tmp_path, model, optimizer)
    finally:
        interrupts.forget()  # for the tests that these ranks run next


@on_ranks(3)
def test_hosts_with_disks_of_their_own_resume(tmp_path):
    def start():
        model = Stack()
        model.scale = torch.nn.Parameter(torch.ones(()))
        model.register_buffer("seen", torch.zeros(()))
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "optimizer": {"type": "Adam"},
            "checkpoint": {"use_node_local_storage": True},
            "compile": {"deepcompile": False},
        }
        return zcompile.initialize(model=model, config=config)[0]

    def train(engine):
        engine.backward(engine(torch.ones(2, WIDTH)).sum() * engine.module.scale)
        engine.step()
        return zcompile.full_state_dict(engine.module)

    first, second, disk = start(), start(), tmp_path / f"host{dist.get_rank() // 2}"
    first.module.seen += dist.get_rank()
    for _ in range(2):
        saved = train(first)
        first.save_checkpoint(disk, "tag")
    second.load_checkpoint(disk)
    torch.testing.assert_close(train(second), train(first), rtol=0, atol=0)
    assert [path.name for path in (disk / "tag").iterdir()] == ["checkpoint-000002"]
    with pytest.raises(CheckpointError, match=r"distcp is missing"):
        zcompile.load_checkpoint(disk / "tag", Stack())
    for host in tmp_path.glob("host*"):
        shutil.copytree(host, merged := tmp_path / f"merged{dist.get_rank()}", dirs_exist_ok=True)
    plain = Stack()
    plain.scale, plain.seen = torch.nn.Parameter(torch.ones(())), torch.nn.Buffer(torch.zeros(()))
    zcompile.load_checkpoint(merged / "tag", plain)
    torch.testing.assert_close(dict(plain.state_dict()), saved | {"seen": torch.zeros(())}, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["folder", "link loop", "pipe"])
@on_ranks(2)
def test_a_manifest_that_is_no_file_falls_back(kind, tmp_path):
    model = zcompile.shard(Stack())
    manifest = [zcompile.save_checkpoint(tmp_path, model, extra=step) for step in range(2)][1] / "manifest.json"
    if not dist.get_rank():
        manifest.unlink()
        {"folder": os.mkdir, "link loop": lambda path: path.symlink_to(path), "pipe": os.mkfifo}[kind](manifest)
    with pytest.warns(match=r"manifest\.json is not a file"):
        assert zcompile.load_checkpoint(tmp_path, model) == 0
