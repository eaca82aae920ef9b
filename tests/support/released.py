"""Small models of each kind that a pickle can hold, and the program that stored them with an earlier release.

To store them for a new release, with that release installed:

    PYTHONPATH=tests torchrun --standalone --nproc-per-node=2 -m support.released tests/fixtures/RELEASE
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import zcompile

TOKENS = torch.tensor([[1, 4, 2, 0, 3]])


def ForCausalLMLoss(logits, labels, **_):
    """Tiling knows Hugging Face's loss by this name."""
    return nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:])


class TinyForCausalLM(nn.Module):
    """What zcompile looks for in a Hugging Face model, in a class whose pickle does not depend on transformers."""

    loss_function = staticmethod(ForCausalLMLoss)

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.lm_head = nn.Embedding(5, 3), nn.Linear(3, 3), nn.Linear(3, 5)
        for number, param in enumerate(self.parameters()):
            param.data = (torch.arange(param.numel()) + number).sin().view_as(param)

    def enable_input_require_grads(self):
        self.embed.register_forward_hook(make_inputs_require_grads)

    def forward(self, tokens, labels=None):
        return (self.loss_function(self.lm_head(self.mix(self.embed(tokens)).tanh()), labels),)


def make_inputs_require_grads(module, args, output):
    output.requires_grad_(True)


def train(model, optimizer, steps):
    for _ in range(steps):
        model(TOKENS, TOKENS)[0].backward()
        optimizer.step()
        optimizer.zero_grad()


def planned_job():
    model = zcompile.shard(TinyForCausalLM(), memory_budget="1MiB", transport="collective")
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def to_pickle():
    """A plan covers all the models on its ranks, so the stored one is for these and `planned_job` together."""
    pickles = {
        "eager": zcompile.shard(TinyForCausalLM()),
        "compiled": torch.compile(TinyForCausalLM(), backend="zero3", options={"compiler": "aot_eager"}),
        "tiled": zcompile.shard(TinyForCausalLM(), tile_tokens=2),
        "input-gradients": zcompile.shard(TinyForCausalLM()),
    }
    pickles["input-gradients"].enable_input_require_grads()
    config = {"train_batch_size": dist.get_world_size(), "optimizer": {"type": "Lion"}}
    engine, optimizer, *_ = zcompile.initialize(model=TinyForCausalLM(), config=config)
    train(engine.module, optimizer, 1)
    return pickles | {"lion": optimizer}


def store(folder):
    pickles = to_pickle()
    model, optimizer = planned_job()
    train(model, optimizer, 2)
    zcompile.save_checkpoint(folder, model, optimizer, {"steps": 2})
    for name, value in pickles.items() if dist.get_rank() == 0 else ():
        torch.save(value, folder / f"{name}.pt")
    dist.barrier()


if __name__ == "__main__":
    from support import released  # so that the pickles name this module, and not __main__

    released.store(Path(sys.argv[1]))
