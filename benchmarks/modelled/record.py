"""Records one steady training step of each job, as the first rank of a fake process group on the hollow device.

It runs on the stand-in device, with a folder and a JSON list of jobs as its arguments.
"""

import contextlib
import functools
import json
import multiprocessing
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import zcompile
from modelled import hollow, log
from modelled.jobs import GPUS_PER_HOST, LONGEST_SEQUENCE, MODELS, Job
from modelled.replay import CLUSTERS, H100
from zcompile import compat
from zcompile.comm import calibrate, choice, transport
from zcompile.planning.trace import HardwareProfile
from zcompile.runtime import startup

_FLOAT32_FLOPS = 50e12
_PREFETCHED_MODULES = 2
_MOST_STEPS = 12
# A system gives the model to call, and a context for each micro-batch, which is told whether that is the last.
Prepared = tuple[Callable, Callable[[bool], contextlib.AbstractContextManager]]


def flash(module, query, key, value, mask, scaling=None, **_):
    """What `scaled_dot_product_attention` picks on a GPU, after autocast's casts. The CPU build would not fuse it."""
    assert mask is None
    arguments = (query.to(value.dtype), key.to(value.dtype), value, 0.0, True)
    result = torch.ops.aten._scaled_dot_product_flash_attention(*arguments, scale=scaling)[0]
    return result.transpose(1, 2).contiguous(), None


def build(job: Job) -> torch.nn.Module:
    """Trained weights are float32. Under LoRA, the frozen ones are bfloat16."""
    architecture, sizes = MODELS[job.model]
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if job.lora else None)
        if job.lora:
            import peft

            peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), model)
            for param in model.parameters():
                param.data = param.data.float() if param.requires_grad else param.data
    return model.train()


def with_zcompile(model: torch.nn.Module, job: Job) -> Prepared:
    cluster = CLUSTERS[job.cluster]
    link = cluster.between_hosts or cluster.within_host
    # zcompile takes NCCL's branch, sees the cluster's hosts, and finds what it would measure on the cluster.
    choice.transport_for = lambda group, *_: transport.NativeTransport(group)
    startup.per_host = lambda *_: GPUS_PER_HOST
    bandwidth = link.bandwidth * cluster.ranks / (cluster.ranks - 1)
    profile = HardwareProfile(link.latency, bandwidth, _FLOAT32_FLOPS, H100.memory, H100.matmul / _FLOAT32_FLOPS)
    calibrate.measure = lambda *_: profile

    options = {} if "autocast" in job.words else {"param_dtype": "bfloat16"}
    if "min" in job.words or job.budget_gib:
        options["memory_budget"] = f"{job.budget_gib}GiB" if job.budget_gib else "min"
    if "recompute" in job.words:
        options["activations"] = "auto"
    if "eager" in job.words:
        run = zcompile.shard(model, **options)
    else:
        run = torch.compile(model, backend="zero3", options=options)
    if "autocast" in job.words:
        run = torch.autocast("cuda", torch.bfloat16)(run)
    return run, lambda last: contextlib.nullcontext() if last else zcompile.no_sync(model)


def selective():
    """Selective checkpointing as torchtitan sets it up: it saves attention's result, and every other product."""
    products = Counter()

    def saves(context, op, *args, **kwargs):
        if op is torch.ops.aten.mm.default:
            products[context.is_recompute] += 1
            return products[context.is_recompute] % 2 == 1
        return op is torch.ops.aten._scaled_dot_product_flash_attention.default

    return create_selective_checkpoint_contexts(saves)


def with_fsdp2(model: torch.nn.Module, job: Job) -> Prepared:
    """When tuned, it gives an untied embedding and head groups of their own, as torchtitan does."""
    tuned = "tuned" in job.words
    compiled = "eager" not in job.words
    blocks = model.model.layers
    for index, block in enumerate(blocks):
        if "recompute" in job.words:
            torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # transformers has one.
            block = checkpoint_wrapper(block, context_fn=selective, preserve_rng_state=False)
            blocks[index] = torch.compile(block, fullgraph=True) if compiled else block
        elif compiled:
            block.compile()
    if compiled:  # zcompile compiles the loss too.
        model.loss_function = torch.compile(model.loss_function)

    apart = tuned and not model.config.tie_word_embeddings
    in_order = [model.model.embed_tokens, *blocks, model.lm_head] if apart else list(blocks)
    options = {"mesh": init_device_mesh("cuda", (dist.get_world_size(),))}
    options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if tuned:
        options["reshard_after_forward"] = False
    for module in (*in_order, model):
        fully_shard(module, **options)
    if "prefetch" in job.words:  # Weights stay until the backward pass, which so has nothing to prefetch.
        for index, module in enumerate(in_order, 1):
            module.set_modules_to_forward_prefetch(in_order[index : index + _PREFETCHED_MODULES])

    def micro_batch(last: bool) -> contextlib.AbstractContextManager:
        if tuned:
            model.set_requires_gradient_sync(last)
            model.set_reshard_after_backward(last)
        return contextlib.nullcontext()

    return model, micro_batch


def record(job: Job, folder: Path) -> None:
    compat.register_fake_backend()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=CLUSTERS[job.cluster].ranks)
    transformers.AttentionInterface.register("sdpa", flash)
    model = build(job)
    log.note_weights(model)
    run, micro_batch = (with_zcompile if job.words[0] == "zcompile" else with_fsdp2)(model, job)
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, fused=True)
    length = min(job.tokens, LONGEST_SEQUENCE)
    batch = torch.zeros(job.tokens // length, length, dtype=torch.long, device="cuda")

    def step() -> list[tuple]:
        log.ENTRIES.clear()
        for number in range(1, job.micro_batches + 1):
            with micro_batch(number == job.micro_batches):
                log.add("phase", op="forward")
                loss = run(input_ids=batch, labels=batch).loss / job.micro_batches
                log.add("phase", op="backward")
                loss.backward()
        log.add("phase", op="update")
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return [(entry["kind"], entry["stream"], entry.get("op"), entry.get("bytes")) for entry in log.ENTRIES]

    # zcompile plans after its first step, and its ranks agree on whole passes once two steps have been alike.
    least_steps = 5 if job.words[0] == "zcompile" else 2
    shapes = [step() for _ in range(least_steps)]
    while shapes[-1] != shapes[-2]:
        if len(shapes) == _MOST_STEPS:
            raise RuntimeError(f"No two steps of {job} were alike.")
        shapes.append(step())
    partial = folder / f"{job.file_name}.part"
    partial.write_text(json.dumps(log.ENTRIES))
    partial.rename(folder / job.file_name)


def main() -> None:
    hollow.install()
    for job in (Job(*fields) for fields in json.loads(sys.argv[2])):
        process = multiprocessing.get_context("fork").Process(target=functools.partial(record, job, Path(sys.argv[1])))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"Could not record {job}.")
        print(f"Recorded {job}.", file=sys.stderr)


if __name__ == "__main__":
    main()
