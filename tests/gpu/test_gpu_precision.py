"""Mixed precision, recomputation by operator and a model's own streams, on CUDA tensors."""

from unittest import mock

import pytest
import torch
from support.gpus import REAL, every_path, needs
from support.models import Blocks, language_loss, llama
from support.ranks import on_gpus
from support.reference import count, matches_unsharded, whole
from support.stress import collectives

import zcompile
from zcompile.planning.trace import Activations
from zcompile.runtime.budget import Budget

WIDTH = 400  # A weight is then too large to be packed with the others, also in 16 bits.


def relative(model):
    return [whole(param.grad) / whole(param.grad).abs().max() for param in model.parameters()]


@pytest.mark.rotated(2)
@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_gpus(1, 3)
def test_autocast_gives_ddps_gradients_in_half_the_bytes(path):
    def script(trial):
        model = Blocks(width=WIDTH)
        run = trial.prepare(model)
        for _ in range(3):
            zcompile.comm_log.reset()
            with torch.autocast("cuda", torch.bfloat16):
                output = run(trial.inputs(8, WIDTH))
            output.square().mean().backward()
        sent = count("reduce_scatter", "bytes")
        assert sent < 0.51 * sum(param.nbytes for param in model.parameters()) and (sent or trial.path == "whole")
        trial.sync(model)
        trial.see(relative(model))

    with collectives():
        matches_unsharded(script, path, 1e-5, lockstep=True, device="cuda")


@needs("transformers")
@pytest.mark.sampled(1 if REAL else 3)
@every_path
@on_gpus(1, 2)
def test_param_dtype_trains_as_a_bfloat16_copy_does(path):
    def script(trial):
        model = llama(hidden_size=32)
        run = trial.prepare(model)
        if trial.path == "whole":
            for param in model.parameters():
                param.data = param.data.bfloat16()
        language_loss(run, trial).backward()
        for param in model.parameters() if trial.path == "whole" else ():
            grad, param.grad = param.grad.float(), None
            param.data = param.data.float()
            param.grad = grad
        trial.sync(model)
        trial.see(relative(model))

    with collectives():  # Inductor's fused kernels round less often.
        matches_unsharded(script, path, 5e-2 if path == "inductor" else 1e-5, True, "cuda", param_dtype="bfloat16")


@pytest.mark.sampled(1 if REAL else 2)
@pytest.mark.parametrize("path", ["aot_eager", pytest.param("inductor", marks=needs("triton"))])
@on_gpus(1)
def test_products_are_kept_or_multiplied_again(path):
    def script(trial):
        model = Blocks(width=32)
        run = trial.prepare(model)
        for mode in ("KEEP", "SELECTIVE", "RECOMPUTE", "OFFLOAD"):
            with mock.patch.object(Budget, "activations_for", lambda *_, mode=mode: Activations[mode]):
                run(trial.inputs(8, 32)).square().mean().backward()
        trial.see_model(model)

    with collectives():
        matches_unsharded(script, path, 1e-4, lockstep=True, device="cuda", activations="auto")


@pytest.mark.rotated(3)
@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_gpus(1, 2)
def test_blocks_on_a_stream_of_the_users(path):
    """The delays make a missing wait read stale memory on a GPU. The stand-in shows only that the code runs."""
    side = torch.cuda.Stream()

    def call(number, block, x):
        if number % 2 == 0:
            return block(x)
        side.wait_stream(torch.cuda.current_stream())
        x.record_stream(side)
        with torch.cuda.stream(side):
            torch.cuda._sleep(5_000_000)
            result = block(x)
        torch.cuda.current_stream().wait_stream(side)
        result.record_stream(torch.cuda.current_stream())
        return result

    def script(trial):
        model = Blocks(6, WIDTH)
        run = trial.prepare(model)
        trial.train(model, lambda _: run(trial.inputs(4, WIDTH), call).square().mean(), steps=4)

    with collectives():
        matches_unsharded(script, path, 1e-4, lockstep=True, device="cuda", memory_budget="min")
