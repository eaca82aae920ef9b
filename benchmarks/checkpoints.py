"""What loading, saving and exporting add to a rank's anonymous memory, for a Llama of about 500M parameters.

Run it under torchrun: `torchrun --nproc-per-node=4 benchmarks/checkpoints.py FOLDER`. It needs Linux, and 20 GB there.
"""

import ctypes
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import zcompile

MIB = 2**20
SIZES = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 14, "num_attention_heads": 12}


def anonymous() -> int:
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(name: str, work: Callable[[], object], made: int = 0) -> object:
    """Print the largest rise on any rank, less the training state that `work` has `made`."""
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again unseen
    before = peak = anonymous()
    done, start = threading.Event(), time.perf_counter()

    def sample() -> None:
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, anonymous())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        result = work()
    finally:
        done.set()
        thread.join()
    added = torch.tensor(peak - before - made)
    dist.all_reduce(added, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{name:28}{added.item() / MIB:8.0f} MiB{time.perf_counter() - start:8.1f} s", flush=True)
    return result


def main(folder: Path) -> None:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32000, **SIZES))
    zcompile.shard(model, transport="collective").init_weights()
    rows = sum(param.to_local().nbytes for param in model.parameters())
    allowed = 2 * max(param.nbytes for param in model.parameters()) + 0.3 * rows
    if dist.get_rank() == 0:
        print(f"{model.num_parameters():,} parameters; a rank's weights and moments take {3 * rows / MIB:.0f} MiB")
        print(f"twice the largest tensor plus 10% of that state is {allowed / MIB:.0f} MiB")
    measure("export", lambda: zcompile.export(model, folder / "export"))
    model = measure(
        "from_pretrained", lambda: zcompile.from_pretrained(folder / "export", transport="collective"), rows
    )
    optimizer, tokens = torch.optim.AdamW(model.parameters(), fused=True), torch.arange(8)[None]
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.barrier()
    time.sleep(1)  # the gradients are freed once all ranks have dropped them
    measure("save", lambda: zcompile.save_checkpoint(folder, model, optimizer))
    measure(
        "save in the background",
        lambda: zcompile.save_checkpoint(folder, model, optimizer, keep=1, background=True).result(),
    )
    measure("load over the state", lambda: zcompile.load_checkpoint(folder, model, optimizer))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    time.sleep(1)
    measure("load into a new optimizer", lambda: zcompile.load_checkpoint(folder, model, optimizer), 2 * rows)
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as own:
        first = [own]
        dist.broadcast_object_list(first)
        main(Path(first[0]))
    dist.destroy_process_group()
