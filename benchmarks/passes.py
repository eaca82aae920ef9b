"""The time that zcompile's own passes take, on graphs of two sizes."""

import time
from unittest import mock

import torch
from torch import nn

from zcompile import passes
from zcompile.backend import compile as backend


def seconds(layers: int) -> float:
    spent = []

    def timed(run):
        def call(*args):
            start = time.process_time()
            result = run(*args)
            spent.append(time.process_time() - start)
            return result

        return call

    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(layers)))
    with (
        mock.patch.object(passes, "schedule", timed(passes.schedule)),
        mock.patch.multiple(
            backend, **{n: timed(getattr(backend, n)) for n in ("mark_parameters", "recompute_weights")}
        ),
    ):
        options = {"compiler": "aot_eager", "regions": False}
        torch.compile(model, backend="zero3", options=options)(torch.ones(2, 256)).sum().backward()
    return sum(spent)


if __name__ == "__main__":
    seconds(2)
    for layers in (100, 400):
        print(f"{layers} layers: {seconds(layers) / layers * 1000:.1f} ms a layer", flush=True)
