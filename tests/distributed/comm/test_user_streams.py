"""A model that uses a stream of its own, under the simulator that finds races."""

import contextlib

import pytest
import torch
from support.models import Block, Blocks
from support.ranks import on_ranks
from support.reference import Trial, both_paths, matches_unsharded, patient
from support.simulator import Simulator

from zcompile.tensor.subclass import weight_of

WIDTH = 301


def switching(simulator):
    """A function that moves the forward pass to a stream, and the backward pass back, as CUDA's autograd would."""

    class Switch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, stream):
            ctx.stream = simulator.current()
            return move(x, stream)

        @staticmethod
        def backward(ctx, grad):
            return move(grad, ctx.stream), None

    def move(tensor, stream):
        """Each stream gets a copy of its own, and waits for the other."""
        before, ready = simulator.current(), simulator.record()
        simulator._stream = stream
        simulator.wait(ready)
        copy = tensor.clone()
        done = simulator.record()
        with simulator.on(before):
            simulator.wait(done)
        return copy

    return Switch.apply


@pytest.mark.sampled(3)
@both_paths
@pytest.mark.parametrize("options", [{"memory_budget": "min"}, {"memory_budget": "1GiB", "stage": 1}], ids=str)
@on_ranks(1, 3)
def test_blocks_on_a_stream_of_the_users(options, path):
    def script(trial):
        model, switch = Blocks(6, WIDTH), switching(simulator)
        run = trial.prepare(model)

        def call(number, block, x):
            if number % 2 and trial.path != "whole":
                return switch(block(switch(x, "user")), "compute")
            return block(x)

        def loss(_):
            with trial.no_sync(model):
                run(trial.inputs(2, WIDTH), call).square().mean().backward()
            return run(trial.inputs(2, WIDTH), call).square().mean()

        trial.train(model, loss, steps=4)

    with Simulator().installed() as simulator:
        matches_unsharded(script, path, lockstep=True, **options)
    assert simulator.races == [] and "user" in simulator.used


@on_ranks(2)
def test_a_job_that_trains_on_another_stream_moves_the_runtime_there():
    with Simulator().installed() as simulator, patient(), contextlib.ExitStack() as stack:
        model = Trial("eager").prepare(Block(WIDTH))
        sharded = simulator.record()
        stack.enter_context(simulator.on("user"))
        simulator.wait(sharded)
        optimizer, guests = torch.optim.SGD(model.parameters()), []
        for _ in range(3):
            guests.append(weight_of(model.linear.weight).comm.compute.is_on_other_stream())
            model(torch.ones(WIDTH)).sum().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert guests == [True, False, False] and simulator.races == []
