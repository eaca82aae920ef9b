"""Weights whose first dimension is too short to share out, such as a stack of two experts on three ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.models import WIDTH, Custom
from support.ranks import on_ranks
from support.reference import Trial, both_paths, matches_unsharded

import zcompile


def build():
    def body(model, x):
        x = (x @ model.experts @ model.back).mean(0) + model.positions[0, :5]
        return x * model.kernel.mean((0, 1, 2)) + model.row[:, :WIDTH]

    shapes = {"experts": (2, WIDTH, 13), "back": (2, 13, WIDTH), "positions": (1, 9, WIDTH), "row": (1, 101)}
    kernel = torch.randn(2, 2, 8, WIDTH).to(memory_format=torch.channels_last)
    return Custom(body, 0, kernel=kernel, **{name: torch.randn(shape) / 3 for name, shape in shapes.items()})


@pytest.mark.rotated(2)
@both_paths
@pytest.mark.parametrize("transport", ["collective", "shared_memory"])
@on_ranks(3)
def test_they_are_cut_evenly_and_train(transport, path):
    def script(trial):
        model = build()
        trial.fit(model, lambda params: torch.optim.AdamW(params, fused=transport == "collective", eps=1e-3))
        with torch.no_grad():
            for shape in [(13,), (WIDTH, 1), (2, 1, 13), (2, 1, 1), (1, 1, 1), (2, WIDTH, 13)]:
                model.experts.mul_(torch.rand(shape))
        trial.see_model(model)
        assert trial.path == "whole" or all(p.to_local().numel() <= 1.1 * p.numel() / 3 for p in model.parameters())

    matches_unsharded(script, path, transport=transport)


@on_ranks(3)
def test_they_train_where_ranks_diverge():
    def script(trial):
        model = build()
        trial.prepare(model)
        trial.train(
            model, lambda _: trial.loss(model) if trial.rank else None, torch.optim.Adafactor(model.parameters())
        )

    matches_unsharded(script, "eager")


@on_ranks(3)
def test_they_are_saved_and_loaded_in_blocks(tmp_path):
    model = build()
    Trial("eager").fit(model)
    expected = zcompile.full_state_dict(model)
    zcompile.save_checkpoint(tmp_path / "ours", model)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "torchs")
    for make in (build, lambda: zcompile.shard(build())):
        ours, torchs = make(), make()
        zcompile.load_checkpoint(tmp_path / "ours", ours)
        dcp.load(torchs.state_dict(), checkpoint_id=tmp_path / "torchs")
        torch.testing.assert_close(
            [zcompile.full_state_dict(m) for m in (ours, torchs)], [expected] * 2, rtol=0, atol=0
        )
