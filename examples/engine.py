"""A DeepSpeed script with one import changed. Run it with `zcompile launch --num_gpus=2 engine.py`."""

import torch
from torch import nn

import zcompile
import zcompile.deepspeed as deepspeed

config = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-2}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": 5}},
    "zero_optimization": {"stage": 3},
}
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1))
engine, optimizer, loader, scheduler = deepspeed.initialize(
    model=model, config=config, training_data=torch.randn(2560, 32)
)

zcompile.stop_requested()  # From here on, SIGTERM and SIGUSR1 only ask the job to stop.
for number, inputs in enumerate(loader):
    inputs = inputs.to(engine.device)
    loss = nn.functional.mse_loss(engine(inputs), inputs.sum(1, keepdim=True))
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0 and number % 10 == 0:
        print(f"batch {number} loss {loss.item():.3f}")
    if zcompile.stop_requested():
        engine.save_checkpoint("run")
        break
