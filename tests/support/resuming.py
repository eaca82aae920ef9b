"""A job for two hosts. It saves after each step, and in step 2 waits in mid-forward until the file `cut` exists."""

import sys
import time
from pathlib import Path

import torch
from torch import nn

import zcompile

folder = Path(sys.argv[1])
model = zcompile.shard(nn.Sequential(*(nn.Linear(300, 300) for _ in range(8))), timeout=8, secondary_shards=1)
optimizer = torch.optim.Adam(model.parameters())
first = zcompile.load_checkpoint(folder, model, optimizer) if any(folder.glob("checkpoint-*")) else 0
print("starting at step", first, flush=True)
for step in range(first, 4):
    hidden = model[0](torch.ones(300))
    if step == 2:
        (folder / "midway").touch()
        while not (folder / "cut").exists():
            time.sleep(0.05)
    for layer in list(model)[1:]:
        hidden = layer(hidden)
    hidden.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    zcompile.save_checkpoint(folder, model, optimizer, step + 1)
