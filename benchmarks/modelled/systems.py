"""Builds a job's model, and sets up zcompile or FSDP2 to train it. It serves the hollow device and real GPUs."""

import contextlib
from collections import Counter
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import zcompile
from modelled.jobs import MODELS, Job

_PREFETCHED_MODULES = 2
# A system gives the model to call, and a context for each micro-batch, which is told whether that is the last.
Prepared = tuple[Callable, Callable[[bool], contextlib.AbstractContextManager]]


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


def training_step(model: torch.nn.Module, job: Job) -> Callable[..., torch.Tensor]:
    """A function that trains on a batch, and returns the loss. It can `announce` each phase as that begins."""
    run, micro_batch = (with_zcompile if job.words[0] == "zcompile" else with_fsdp2)(model, job)
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, lr=1e-4, fused=True)

    def step(batch: torch.Tensor, announce: Callable[[str], None] = lambda phase: None) -> torch.Tensor:
        for number in range(1, job.micro_batches + 1):
            with micro_batch(number == job.micro_batches):
                announce("forward")
                loss = run(input_ids=batch, labels=batch).loss / job.micro_batches
                announce("backward")
                loss.backward()
        announce("update")
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def with_zcompile(model: torch.nn.Module, job: Job) -> Prepared:
    options = {} if "autocast" in job.words else {"param_dtype": "bfloat16"}
    if "min" in job.words or job.budget_gib:
        options["memory_budget"] = f"{job.budget_gib}GiB" if job.budget_gib else "min"
    if "recompute" in job.words:
        options["activations"] = "auto"
    if "exchange" in job.words:
        options["experts"] = "exchange"
    if "eager" in job.words:
        run = zcompile.shard(model, **options)
    else:
        run = torch.compile(model, backend="zero3", options=options | {"compiler": job.compiler})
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
            blocks[index] = torch.compile(block, backend=job.compiler, fullgraph=True) if compiled else block
        elif compiled:
            block.compile(backend=job.compiler)
    if compiled:  # zcompile compiles the loss too.
        model.loss_function = torch.compile(model.loss_function, backend=job.compiler)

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
