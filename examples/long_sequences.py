"""Train on sequences that all ranks split: `torchrun --nproc-per-node=2 long_sequences.py [--length 4096]`."""

import argparse

import torch
import torch.distributed as dist
import transformers

import zcompile

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--length", type=int, default=4096)
parser.add_argument("--group", type=int, help="ranks that split one batch (default: all)")
args = parser.parse_args()

zcompile.init_distributed()
size = args.group or dist.get_world_size()
sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 4, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
options = {"sequence_parallel": size, "activations": "auto", "tile_tokens": 512}
model = torch.compile(model, backend="zero3", options=options)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

data = torch.Generator().manual_seed(dist.get_rank() // size)  # the ranks of a group draw the same batches
for step in range(30):
    tokens = ((torch.randint(16, (1, 1), generator=data) + torch.arange(args.length)) % 16).to(model.device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step} loss {loss.item():.3f}")
