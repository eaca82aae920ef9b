"""This module implements the `zcompile` command."""

from __future__ import annotations

import argparse
import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from zcompile.checkpoint.exporting import export_checkpoint
from zcompile.deepspeed.reading import read_config
from zcompile.deepspeed.review import Review, printable
from zcompile.errors import CheckpointError, ConfigError
from zcompile.launch import command
from zcompile.options import parse_dtype
from zcompile.planning.jobs import OPTIMIZERS, QUANTIZED, Job
from zcompile.planning.trace import HardwareProfile
from zcompile.sizes import parse_bytes
from zcompile.stores import places

_HOP_SECONDS = 5e-6  # This is one network hop. A collective is modelled as hops up a tree of ranks, and back down.
_MEMORY_BANDWIDTH = 2e12


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="zcompile")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "Predict a rank's memory and step time, without a cluster. Exits with 0 if the job fits, and 1 if not."
    plan = commands.add_parser("plan", help="predict whether a training job fits", description=about)
    plan.add_argument("model", help="a Hugging Face language or vision-language model: its config.json, folder or name")
    plan.add_argument("--ranks", type=_count, required=True)
    plan.add_argument("--memory", type=_size, required=True, help="each rank's budget, such as 72GiB")
    plan.add_argument("--batch", type=_count, default=1, help="sequences in a rank's micro-batch (default: 1)")
    plan.add_argument("--length", type=_count, help="tokens in a sequence (default: 2048, or the model's most)")
    plan.add_argument("--micro-batches", type=_count, default=1, help="in a step, under no_sync (default: 1)")
    plan.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="as param_dtype")
    plan.add_argument("--autocast", action="store_true", help="the dtype is autocast's, as with Trainer's bf16=True")
    plan.add_argument("--checkpointing", action="store_true", help="recompute each block's activations")
    plan.add_argument("--stage", type=int, choices=[1, 2, 3], default=3)
    plan.add_argument("--replicas", type=_count, default=1, help="of a hybrid mesh, each sharded apart (default: 1)")
    plan.add_argument("--activations", choices=["keep", "auto", "recompute"], default="keep")
    plan.add_argument("--sequence-parallel", type=_count, default=1, help="ranks that split a batch (default: 1)")
    plan.add_argument("--experts", choices=["gather", "exchange"], default="gather", help="the plan compares both")
    plan.add_argument("--tile-tokens", type=_count, help="run the MLPs and the loss in tiles of this many tokens")
    plan.add_argument("--offload", choices=["optimizer", "parameters"])
    plan.add_argument("--optimizer", choices=list(OPTIMIZERS), default="adamw")
    plan.add_argument("--lora", type=_count, metavar="RANK", help="train only adapters of this rank")
    plan.add_argument("--lora-targets", type=_names, default=(), help="such as q_proj,v_proj (default: all linear)")
    plan.add_argument("--quantize", choices=list(QUANTIZED), help="the frozen linear layers, as in QLoRA")
    plan.add_argument("--freeze", type=_names, default=(), help="modules not to train, such as visual,embed_tokens")
    plan.add_argument("--reference", action="store_true", help="add a frozen copy that runs on each batch, as in DPO")
    plan.add_argument("--bandwidth", type=_size, default="50GB", help="a rank's link, in a second (default: 50GB)")
    plan.add_argument("--tflops", type=_rate, default=400.0, help="what a device sustains (default: 400)")
    plan.add_argument("--buckets", action="store_true", help="list each bucket too")
    plan.add_argument("--picture", type=_svg, help="an SVG file to draw the step in")
    plan.set_defaults(run=_plan, refuse=plan.error)
    export = commands.add_parser("export", help="write a checkpoint's unsharded weights as safetensors")
    export.add_argument("checkpoint", type=_place, help="a checkpoint, or a folder of them for the newest; or a URL")
    export.add_argument("out", type=_place, help="the folder or URL to write")
    export.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="to cast to")
    export.add_argument("--trainable-only", action="store_true", help="leave out frozen weights and buffers")
    export.set_defaults(run=_export, refuse=export.error)
    about = "Give each key of a DeepSpeed config its verdict. Exits with 0 if the config can run, and 1 if not."
    check = commands.add_parser("check", help="say whether a DeepSpeed config can run", description=about)
    check.add_argument("config", help="a JSON file")
    check.set_defaults(run=_check)
    about = "Start a script's ranks on this host, or over ssh on those of a hostfile. It takes DeepSpeed's flags."
    launch = commands.add_parser("launch", help="start a training job", description=about, allow_abbrev=False)
    command.add_arguments(launch)
    launch.set_defaults(run=command.launch, refuse=launch.error)
    args = parser.parse_args(arguments)
    return args.run(args)


def _check(args: argparse.Namespace) -> int:
    try:
        review = Review(read_config(args.config))
    except ConfigError as error:
        print(error, file=sys.stderr)
        return 1
    for finding in review.findings:
        print(f"{finding.verdict:9}{finding}")
    refused = printable(", ".join(finding.key for finding in review.refusals))
    later = ' once the "auto" values are supplied' * any(finding.verdict == "later" for finding in review.findings)
    print(f"\nIt cannot run, because of {refused}." if refused else f"\nIt can run{later}.")
    return int(bool(refused))


def _export(args: argparse.Namespace) -> int:
    try:
        source = export_checkpoint(args.checkpoint, args.out, parse_dtype("--dtype", args.dtype), args.trainable_only)
    except (CheckpointError, OSError) as error:
        args.refuse(str(error))
    print(f"Exported {source} to {args.out}.")
    return 0


def _plan(args: argparse.Namespace) -> int:
    for flag, size in (("--replicas", args.replicas), ("--sequence-parallel", args.sequence_parallel)):
        if args.ranks % size:
            args.refuse(f"{flag} {size} does not divide the {args.ranks} ranks")
    if args.quantize and not args.lora:
        args.refuse("--quantize needs --lora, since quantized weights cannot be trained")
    if args.lora_targets and not args.lora:
        args.refuse("--lora-targets needs --lora, the adapters' rank")
    try:
        from zcompile.integrations.hf import dry_run, plan_command
    except ModuleNotFoundError as error:
        args.refuse(f"it needs {error.name}: pip install 'zcompile[hf]'")
    try:
        config = dry_run.load_config(args.model)
    except Exception as error:  # transformers raises many kinds of error for a bad config.
        args.refuse(f"cannot read a model's config from {args.model}: {error}")
    most = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    args.length = args.length or int(min(2048, most))
    args.dtype = getattr(torch, args.dtype)
    if args.length > dry_run.most_tokens(config):
        args.refuse(f"--length {args.length} is more than the {most} positions that {args.model} has")
    job = Job(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Job)})
    share = (args.ranks - 1) / args.ranks  # This share of a bucket crosses a rank's link.
    latency = 2 * _HOP_SECONDS * math.log2(args.ranks)
    hardware = HardwareProfile(
        latency, args.bandwidth / share if share else _MEMORY_BANDWIDTH, args.tflops * 1e12, _MEMORY_BANDWIDTH
    )
    try:
        text, fits = plan_command.report(config, job, args.memory, hardware, args.buckets, args.picture)
    except ModuleNotFoundError as error:
        args.refuse(f"it needs {error.name}: pip install {error.name}")
    except (ValueError, RuntimeError, TypeError) as error:
        args.refuse(f"cannot run {args.model} as a language model without values: {str(error)[:400]}")
    readers = "each" if job.sequence_parallel == 1 else f"each group of {job.sequence_parallel}"
    print(
        f"{args.model} on {job.ranks:,} ranks, {readers} with {job.micro_batches} x {job.batch} x {job.length:,} tokens"
    )
    print("These are predictions, not measurements: for float32 trained weights, and the link and device below.")
    print(f"\n{text}")
    return 0 if fits else 1


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _rate(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def _size(text: str) -> int:
    if (nbytes := parse_bytes(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GiB")
    return nbytes


def _place(text: str) -> places.Place:
    try:
        return places.locate(text)
    except ValueError as error:  # argparse would quote the text, and with it any credentials.
        raise argparse.ArgumentTypeError(str(error)) from None


def _svg(text: str) -> Path:
    if Path(text).suffix.lower() != ".svg" or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not an .svg file in a folder that exists")
    return Path(text)


if __name__ == "__main__":
    sys.exit(main())
