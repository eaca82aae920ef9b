"""Sharded training in one line. Run it with `torchrun --nproc-per-node=2 one_line.py`, or with plain `python`."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1))
model = torch.compile(model, backend="zero3")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

rank, device = torch.distributed.get_rank(), next(model.parameters()).device
torch.manual_seed(rank)  # each rank draws its own batches
for step in range(41):
    inputs = torch.randn(64, 32, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step % 10 == 0:
        print(f"step {step} loss {loss.item():.3f}")
