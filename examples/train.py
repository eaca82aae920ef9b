"""Train a Hugging Face causal language model on text, sharded over the ranks that torchrun starts.

By default, a small Llama learns the Python language reference, byte by byte. It ships with Python.
"""

import argparse
import pydoc_data.topics
import resource
import signal
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import zcompile


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face model's name or folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file to train on")
    parser.add_argument("--steps", type=positive, default=60)
    parser.add_argument("--batch", type=positive, default=4, help="sequences for each rank in a step")
    parser.add_argument("--length", type=positive, default=128, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, help="default: 2e-3, or 1e-4 with --model")
    parser.add_argument("--compiler", choices=["inductor", "aot_eager"], default="inductor")
    parser.add_argument("--param-dtype", choices=["bfloat16"], help="compute in this, over float32 master weights")
    parser.add_argument("--save", help="a folder or URL for the two newest checkpoints. A restart goes on from there")
    parser.add_argument("--save-every", type=positive, default=100, help="steps between them; also saved at the end")
    parser.add_argument("--resume", help="a checkpoint or a folder of them, to go on from until --steps")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def read_text(path: Path | None) -> str:
    try:
        return path.read_text(encoding="utf-8") if path else "\n".join(pydoc_data.topics.topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read --text {path} as UTF-8 text: {error}")


def load(name: str | None, text: str, **precision: str | None) -> tuple[torch.nn.Module, torch.Tensor]:
    if name is None:
        sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
        return model, torch.tensor(list(text.encode()))
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = zcompile.from_pretrained(
            name, model_class=transformers.AutoModelForCausalLM, dtype=torch.float32, **precision
        )
    except (OSError, ValueError, zcompile.errors.CheckpointError) as error:
        sys.exit(f"Cannot load --model {name} as a causal language model: {error}")
    model.loss_type = model.loss_type or "ForCausalLM"  # unset, it causes a log message, which breaks the graph
    return model, torch.tensor(tokenizer(text, verbose=False).input_ids)


def resume(args: argparse.Namespace, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> list[float]:
    """The losses so far. The random generators, and so the batches, go on from where they were.

    A job that is restarted has the same arguments as before, so its own checkpoints come first.
    """
    for flag, folder in (("--save", args.save), ("--resume", args.resume)):
        try:
            if folder:
                return zcompile.load_checkpoint(folder, model, optimizer)["losses"]
        except (FileNotFoundError, zcompile.errors.CheckpointError) as error:
            if flag == "--resume" or not isinstance(error, FileNotFoundError):
                sys.exit(f"Cannot resume from {flag}: {error}")
    return []


def peak_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    args = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    precision = {"param_dtype": args.param_dtype}
    model, tokens = load(args.model, read_text(args.text), **precision)
    if len(tokens) < args.length:
        sys.exit(f"The text has {len(tokens)} tokens, fewer than --length {args.length}.")
    if args.length > getattr(model.config, "max_position_embeddings", args.length):
        sys.exit(f"--length {args.length} is more than the model's {model.config.max_position_embeddings} positions.")

    model = torch.compile(model.train(), backend="zero3", options={"compiler": args.compiler, **precision})

    rank, world, device = dist.get_rank(), dist.get_world_size(), next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr or (1e-4 if args.model else 2e-3), fused=True)
    torch.manual_seed(1 + rank)
    windows = tokens.unfold(0, args.length, 1)
    losses, seconds = resume(args, model, optimizer), []
    if len(losses) >= args.steps:
        sys.exit(f"The checkpoint is already at step {len(losses)}. Pass more --steps.")
    progress = tqdm(range(len(losses), args.steps), "compiling", args.steps, initial=len(losses), disable=rank > 0)
    if args.save:
        zcompile.stop_requested()  # From here on, SIGTERM and SIGUSR1 only ask the job to stop.
    for _ in progress:
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (args.batch,))].to(device)
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / world
        dist.all_reduce(mean)
        losses.append(mean.item())
        seconds.append(time.perf_counter() - start)
        progress.set_description(f"loss {losses[-1]:.3f}", refresh=False)
        stopping = args.save and zcompile.stop_requested()
        if args.save and (stopping or len(losses) % args.save_every == 0 or len(losses) == args.steps):
            zcompile.save_checkpoint(args.save, model, optimizer, {"losses": losses}, keep=2)
        if stopping and len(losses) < args.steps:
            if rank == 0:
                progress.write(f"Stopped and saved at step {len(losses)}. Run the same command to go on.")
            sys.exit(128 + signal.SIGTERM)

    memory = [None] * world
    shards = sum(param.to_local().nbytes for param in model.parameters()) / 2**20
    dist.all_gather_object(memory, (peak_mib(device), shards))
    if rank == 0:
        few = max(1, args.steps // 10)
        first, last = statistics.mean(losses[:few]), statistics.mean(losses[-few:])
        print(f"loss {first:.3f} -> {last:.3f} (means of the first and last {few} steps)")
        print(f"{world * args.batch * args.length / statistics.median(seconds):,.0f} tokens/s (median step)")
        whole = sum(param.nbytes for param in model.parameters()) / 2**20
        for number, (peak, held) in enumerate(memory):
            print(f"rank {number}: peak memory {peak:,.0f} MiB, holds {held:,.1f} of {whole:,.1f} MiB of weights")


if __name__ == "__main__":
    with logging_redirect_tqdm():  # Log lines then appear above the progress bar, and not inside it.
        main()
