"""A training job with every awkward kind of state, for checkpoints."""

import random

import numpy
import torch
import torch.distributed as dist
from torch import nn

import zcompile


class Awkward(nn.Module):
    """It has ties, a scalar, fewer rows than ranks, no rows, and frozen, unused and channels-last weights."""

    def __init__(self, noisy=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(13, 7), nn.Linear(7, 13, bias=False)
        self.head.weight = self.embed.weight
        self.frozen, self.unused, self.thin = nn.Linear(7, 7).requires_grad_(False), nn.Linear(7, 5), nn.Linear(7, 1)
        self.conv = nn.Conv2d(7, 7, (1, 3), padding=(0, 1)).to(memory_format=torch.channels_last)
        self.gain, self.empty = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.empty(0, 3))
        self.norm, self.drop = (nn.BatchNorm1d(7), nn.Dropout(0.3)) if noisy else (nn.Identity(), nn.Identity())

    def forward(self, tokens):
        x = self.drop(self.norm(self.frozen(self.embed(tokens))))
        x = self.conv(x[:, :, None, None]).flatten(1)
        return self.head(x * self.gain + self.thin(x))


class Job:
    def __init__(self, seed=0, noisy=True, optimizer="AdamW", path="eager", **options):
        torch.manual_seed(seed)
        self.model, self.noisy, self.done = Awkward(noisy), noisy, 0
        if path in ("aot_eager", "inductor"):
            self.model = torch.compile(self.model, backend="zero3", options={"compiler": path, **options})
        elif path == "eager":
            zcompile.shard(self.model, **options)
        self.rank, self.world = (0, 1) if path == "whole" else (dist.get_rank(), dist.get_world_size())
        params = list(self.model.parameters())
        groups = [{"params": params[:1], "lr": 0.02}, {"params": params[1:]}]
        name, _, flag = optimizer.partition(" ")
        self.optimizer = getattr(torch.optim, name)(groups, lr=0.01, **{flag: True} if flag else {})
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3], 0.7)
        for generate in (torch.manual_seed, random.seed, numpy.random.seed):
            generate(seed + self.rank)

    def train(self, steps):
        """Without noise, the ranks split one global batch."""
        for _ in range(steps):
            tokens = torch.randint(
                13, (2, 12), generator=None if self.noisy else torch.Generator().manual_seed(self.done)
            )
            inputs, labels = tokens[:, self.rank :: self.world]
            scale = 1 + self.noisy * (random.random() + numpy.random.random())
            (nn.functional.cross_entropy(self.model(inputs), labels) * scale).backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            self.done += 1
        return self

    def save(self, folder, **options):
        extra = {"done": self.done, "scheduler": self.scheduler.state_dict()}
        return zcompile.save_checkpoint(folder, self.model, self.optimizer, extra, **options)

    def load(self, folder):
        extra = zcompile.load_checkpoint(folder, self.model, self.optimizer)
        self.done = extra["done"]
        self.scheduler.load_state_dict(extra["scheduler"])
        return self

    def state(self):
        moments = {
            f"{number} {key}": value.full_tensor() if hasattr(value, "full_tensor") else torch.as_tensor(value).clone()
            for number, state in self.optimizer.state_dict()["state"].items()
            for key, value in state.items()
        }
        return zcompile.full_state_dict(self.model) | moments


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
