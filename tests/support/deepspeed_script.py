"""A script as DeepSpeed's users write them. The tests run it with DeepSpeed, and with only its imports changed."""

import argparse
import json
from pathlib import Path

import deepspeed
import deepspeed.comm as dist
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
)
from torch import nn

BATCH, SAVED_AT, STEPS = 12, 3, 6


class Model(nn.Module):
    """It has tied and frozen weights, a buffer, and sizes that neither 2 nor 3 divides."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(13, 7), nn.Linear(7, 13, bias=False)
        self.head.weight = self.embed.weight
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 7)) for _ in range(2))
        self.last = nn.Linear(14, 7)
        self.gain = nn.Parameter(torch.tensor([0.5]))
        self.register_buffer("shift", torch.linspace(0, 1, 7))

    def forward(self, tokens, labels):
        x = self.frozen(self.embed(tokens)) + self.shift.to(self.gain.dtype)
        for block in self.blocks:
            x = x + deepspeed.checkpointing.checkpoint(block, x)
        x = self.last(torch.cat([x, x.tanh()], -1))
        return nn.functional.cross_entropy(self.head(x * self.gain).float(), labels)


def build(stage, seed=0, **settings):
    config = {
        "train_batch_size": BATCH,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": [0.02, 0.01], "warmup_num_steps": 5}},
        "zero_optimization": {"stage": stage, "sub_group_size": 50},
        "zcompile": {"compiler": "aot_eager"},
    } | settings
    torch.manual_seed(seed)
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=stage == 3):
        model = Model()
    with deepspeed.zero.GatheredParameters([model.embed.weight, model.frozen.bias], modifier_rank=0):
        if dist.get_rank() == 0:
            model.embed.weight.data.normal_(0, 0.5)
            model.frozen.bias.data[:3] = 0.25 + seed
    model.shift += seed
    trained = [param for param in model.parameters() if param.requires_grad]
    groups = [
        {"params": [p for p in trained if len(getattr(p, "ds_shape", p.shape)) == 2], "weight_decay": 0.1 + seed},
        {"params": [p for p in trained if len(getattr(p, "ds_shape", p.shape)) == 1], "weight_decay": 0.0},
    ]
    return deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]


def train(engine, until, seen=None):
    while engine.global_steps < until:
        draws = torch.Generator().manual_seed(engine.micro_steps % 2 + 2 * engine.global_steps)
        batch = torch.randint(13, (2, BATCH // 2), generator=draws).to(get_accelerator().current_device_name())
        loss = engine(*batch[:, dist.get_rank() :: dist.get_world_size()])
        engine.backward(loss)
        if seen is not None and engine.is_gradient_accumulation_boundary():
            total = loss.detach().clone()
            dist.all_reduce(total, op=dist.ReduceOp.SUM)
            seen[f"loss {engine.global_steps}"] = total
            seen[f"grad {engine.global_steps}"] = safe_get_full_grad(engine.module.embed.weight).clone()
        # Below stage 3, DeepSpeed's forward pass sees an edit only after the next update.
        if engine.global_steps == 1 and engine.is_gradient_accumulation_boundary():
            weight = engine.module.last.weight  # DeepSpeed can set only what the ranks divide
            safe_set_full_fp32_param(weight, safe_get_full_fp32_param(weight) * 0.5)
            safe_set_full_optimizer_state(weight, safe_get_full_optimizer_state(weight, "exp_avg") * -1, "exp_avg")
        engine.step()


def state(engine):
    found = {"shift": engine.module.shift.float(), "lr": torch.tensor(engine.get_lr())}
    for name, param in engine.module.named_parameters():
        if param.requires_grad:
            found[name] = safe_get_full_fp32_param(param).clone()
            # Below stage 3, DeepSpeed can show only the first group's moments.
            for key in ("exp_avg", "exp_avg_sq") if name.endswith("weight") else ():
                found[f"{name} {key}"] = safe_get_full_optimizer_state(param, key).clone()
        else:
            away = hasattr(param, "ds_id") and param.ds_status == ZeroParamStatus.NOT_AVAILABLE
            with deepspeed.zero.GatheredParameters(param, enabled=away):
                found[name] = param.data.to(torch.float32, copy=True)
    return found


def run(folder, **settings):
    engine, seen = build(**settings), {}
    train(engine, SAVED_AT, seen)
    own = {"rank": engine.global_rank}
    engine.save_checkpoint(folder, client_state={"epoch": 4, "args": argparse.Namespace(rate=0.5), "own": own})
    saved = state(engine)
    train(engine, STEPS, seen)
    results = {"seen": seen, "saved": saved, "end": state(engine)}
    if dist.get_rank() == 0:
        torch.save(results, folder / "results.pt")
    engine.destroy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", type=json.loads)
    parser.add_argument("--local_rank", type=int)
    args = parser.parse_args()
    deepspeed.init_distributed("gloo")
    for name, job in args.jobs.items():
        run(args.folder / name, **job)
