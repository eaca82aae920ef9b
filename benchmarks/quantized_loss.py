"""Fine-tune distilgpt2 for 200 steps with and without quantized communication, and compare the losses.

Run it under torchrun: `torchrun --nproc-per-node=2 benchmarks/quantized_loss.py`.
"""

import pydoc_data.topics

import torch
import torch.distributed as dist
import transformers

import zcompile

MODEL, STEPS, LENGTH, HELD_OUT = "distilbert/distilgpt2", 200, 32, 64


def train(windows: torch.Tensor, quantized: bool) -> list[float]:
    """The mean loss of the last 20 steps, and the loss on held-out text before and after, with exact weights."""
    model = zcompile.from_pretrained(MODEL, quantize_weights=quantized, quantize_gradients=quantized)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    held, rest = (
        part[dist.get_rank() :: dist.get_world_size()].to(model.device)
        for part in (windows[:HELD_OUT], windows[HELD_OUT:])
    )

    def evaluate() -> torch.Tensor:
        with torch.no_grad(), zcompile.gathered(model):
            return model(input_ids=held, labels=held).loss

    before = evaluate()
    for tokens in rest[:STEPS, None]:
        losses.append(model(input_ids=tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    figures = torch.stack([torch.stack(losses[-20:]).mean().detach(), before, evaluate()])
    dist.all_reduce(figures)
    return (figures / dist.get_world_size()).tolist()


if __name__ == "__main__":
    text = "\n".join(pydoc_data.topics.topics.values())
    ids = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), verbose=False).input_ids
    )
    windows = ids.unfold(0, LENGTH, LENGTH)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    for quantized in (False, True):
        last, before, after = train(windows, quantized)
        if dist.get_rank() == 0:
            print(f"{quantized=}: last steps {last:.4f}; held out {before:.4f} -> {after:.4f}", flush=True)
