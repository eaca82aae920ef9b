"""The bytes that the fullest rank holds for 4-bit weights and for 8-bit optimizer state, by the number of ranks.

`python benchmarks/low_bit.py [RANKS ...]`, on the reference model. It needs bitsandbytes.
"""

import gc
import os
import subprocess
import sys
import tempfile

import bitsandbytes as bnb
import torch
import torch.distributed as dist
import transformers
from workload import llama

import zcompile


def held() -> int:
    """All of this process's tensor memory, so that nothing whole can hide."""
    gc.collect()
    plain = (value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter))
    storages = (tensor.untyped_storage() for tensor in plain if not tensor.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(folder: str) -> None:
    zcompile.init_distributed()
    four_bit, before = transformers.BitsAndBytesConfig(load_in_4bit=True), held()
    packed = zcompile.from_pretrained(folder, quantization_config=four_bit, transport="collective")
    dense = sum(param.to_local().nbytes for param in packed.parameters() if not hasattr(param, "quant_state"))
    sizes = [held() - before - dense]

    model, tokens = zcompile.from_pretrained(folder, transport="collective", memory_budget="min"), torch.arange(8)[None]
    optimizer = bnb.optim.AdamW8bit(model.parameters())
    model(input_ids=tokens, labels=tokens).loss.backward()
    assert all(param.grad is not None for param in model.parameters())
    before = held()
    zcompile.comm_log.reset()
    optimizer.step()
    found = torch.tensor([*sizes, held() - before]) / 2**20
    dist.all_reduce(found, dist.ReduceOp.MAX)
    if not dist.get_rank():
        ranks = dist.get_world_size()
        print(f"{ranks:5}", *(f"{size:9.2f} ({size * ranks:5.1f})" for size in found), flush=True)


if __name__ == "__main__" and "RANK" in os.environ:
    measure(sys.argv[1])
elif __name__ == "__main__":
    print("ranks  4-bit weights      8-bit state    MiB (times the ranks)", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        llama().save_pretrained(folder)
        for ranks in sys.argv[1:] or "1234":
            launch = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
            subprocess.run([sys.executable, *launch, __file__, folder], check=True)
