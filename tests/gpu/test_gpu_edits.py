"""Edits, the user's collectives and exports of weights on a GPU, where NCCL needs one order on all ranks."""

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Custom
from support.ranks import on_gpus
from support.reference import matches_unsharded

import zcompile


def build():
    return Custom(lambda model, x: model.layers[0](x @ model.stack[0]), 1, stack=torch.randn(1, WIDTH, WIDTH))


@pytest.mark.rotated(2)
@on_gpus(2)
def test_a_weight_that_differs_by_rank_is_broadcast():
    def script(trial):
        model = build()
        trial.prepare(model)

        def loss(_):
            stack = model.stack.data
            stack[0, trial.rank] = trial.inputs(WIDTH)
            dist.broadcast(stack, 1)
            dist.broadcast(received := torch.empty_like(stack) if trial.rank else stack, 0)
            trial.see(received)
            with trial.no_sync(model):
                trial.loss(model).backward()
            trial.see(model.stack.grad)
            return trial.loss(model)

        trial.train(model, loss)

    matches_unsharded(script, "eager", device="cuda")


@on_gpus(2)
def test_weights_with_few_rows_are_saved_from_the_device(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    model = zcompile.shard(build().cuda())
    expected = zcompile.full_state_dict(model)
    zcompile.save_checkpoint(tmp_path, model)
    zcompile.load_checkpoint(tmp_path, resumed := zcompile.shard(build().cuda()))
    files.save_file(resumed.state_dict(), file := tmp_path / f"{dist.get_rank()}.safetensors")
    torch.testing.assert_close(files.load_file(file), dict(expected), rtol=0, atol=0)
