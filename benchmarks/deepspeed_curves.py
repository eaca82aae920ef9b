"""Run one training script under DeepSpeed and under zcompile, with only the import changed, and compare the curves.

Run it under torchrun: `DS_ACCELERATOR=cpu torchrun --nproc-per-node=2 benchmarks/deepspeed_curves.py`.
"""

import sys

import deepspeed
import torch
import torch.distributed as dist
import transformers

import zcompile.deepspeed

STEPS = 20
CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 3e-3, "weight_decay": 0.1}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": 3e-3, "warmup_num_steps": 6, "total_num_steps": 30},
    },
}


def script(library, config: dict) -> torch.Tensor:
    """Each step's loss, learning rate and gradient norm."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, use_cache=False, **sizes))
    data = (torch.randint(99, (STEPS * 4 * dist.get_world_size(), 1)) + torch.arange(16)) % 99
    engine, _, loader, _ = library.initialize(
        model=model,
        model_parameters=model.parameters(),
        training_data=torch.utils.data.TensorDataset(data),
        config=config,
    )
    curve = []
    for (tokens,) in loader:
        loss = engine(input_ids=tokens.to(engine.device), labels=tokens.to(engine.device)).loss
        engine.backward(loss)
        boundary = engine.is_gradient_accumulation_boundary()
        engine.step()
        if boundary:
            curve.append([loss.item(), engine.get_lr()[0], float(engine.get_global_grad_norm())])
    return torch.tensor(curve, dtype=torch.float64)


def main() -> None:
    deepspeed.init_distributed()
    agree = True
    for stage, bf16 in ((1, False), (2, False), (3, False), (3, True)):
        config = CONFIG | {"zero_optimization": {"stage": stage}, "bf16": {"enabled": bf16}}
        theirs, ours = script(deepspeed, config), script(zcompile.deepspeed, config)
        loss, rate, norm = (theirs - ours).abs().amax(0).tolist()
        agree &= loss <= (2**-8 * theirs[:, 0].max() if bf16 else 1e-4) and rate < 1e-12
        if dist.get_rank() == 0:
            print(
                f"stage {stage} {'bf16' if bf16 else 'fp32'}: loss {theirs[0, 0]:.3f} -> {theirs[-1, 0]:.3f}, "
                f"{int((theirs[:, 2] > 1).sum())} of {len(theirs)} steps clipped; "
                f"the largest differences: loss {loss:.1e}, rate {rate:.1e}, norm {norm:.1e}",
                flush=True,
            )
    sys.exit(0 if agree else "The curves do not agree.")


if __name__ == "__main__":
    main()
