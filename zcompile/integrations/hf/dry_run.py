"""This module records a *dry run*: one rank's training step of a Hugging Face model, with no values and no cluster.

The model is on the meta device, and a fake process group stands in for the other ranks.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import fnmatch
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from zcompile import compat
from zcompile.integrations.hf import meta_kernels
from zcompile.options import REPLICATE, SHARD
from zcompile.parallel.experts.load import load_of
from zcompile.planning.jobs import Job, Recording
from zcompile.runtime.context import runtime_of
from zcompile.sharding.contexts import accumulating, sharded_weights
from zcompile.tensor.subclass import weight_of
from zcompile.transforms import tiled_loss, wrap
from zcompile.transforms.blocks import find_blocks


def load_config(name: str) -> Any:
    """Load a model's config from a file, from a folder, or by the model's name on the Hub."""
    if name.endswith(".json") and not Path(name).is_file():
        raise FileNotFoundError("there is no such file")
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def most_tokens(config: Any) -> int:
    """Return the longest sequence that the model takes.

    Learned position embeddings limit the length to the size of their table. Rotary embeddings set no limit.
    """
    text = config.get_text_config()
    learned = getattr(text, "rope_parameters", None) is None
    return (learned and getattr(text, "max_position_embeddings", None)) or 2**31


class DryRuns:
    """This records dry runs. It builds and compiles a job's model once, and then uses it for any length."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._models = dict[Job, list[Any]]()

    def record(self, job: Job) -> Recording:
        """Record one step of `job`. Call this inside `fake_world`.

        The recording ignores the options that `Job.as_recorded` resets, so the caller must account for those options.
        """
        key = dataclasses.replace(job.as_recorded(), length=0)
        if key not in self._models:
            trained = self._compiled(_trainable(self._build(job), job), job)
            frozen = [self._compiled(self._build(job).requires_grad_(False), job)] if job.reference else []
            self._models[key] = [trained, *frozen]
        model, *references = self._models[key]
        weights = sharded_weights(model)
        recorder = runtime_of(weights[0]).recorder
        tokens = torch.zeros(job.batch, job.length, device="meta").long()
        resident = recorder.live
        for left in reversed(range(job.micro_batches)):
            for reference in references:
                with torch.no_grad(), tiled_loss.loss_only(), recorder.fused_loss():
                    reference(input_ids=tokens, labels=tokens)
            with accumulating(model) if left else contextlib.nullcontext(), recorder.fused_loss():
                model(input_ids=tokens, labels=tokens).loss.backward()
        trace = recorder.finish()
        assert trace is not None
        model.zero_grad()
        params = [param for part in (model, *references) for param in part.parameters()]
        counts = (sum(p.to_local().numel() for p in params if p.requires_grad is trains) for trains in (True, False))
        layers = [m for part in (model, *references) for m in part.modules() if m is not part.get_output_embeddings()]
        linear = [m.weight for m in layers if type(m).__name__ in ("Linear", "Conv1D") and hasattr(m, "weight")]
        packable = {w.id: w.shard.local.numel() for p in linear if not p.requires_grad and (w := weight_of(p))}
        experts = load_of(compat.dynamo.unwrap_compiled(model), trace)
        return Recording(trace, resident, next(counts), next(counts), packable, experts)

    def _build(self, job: Job) -> Any:
        config = copy.deepcopy(self._config)
        config.use_cache = config.get_text_config().use_cache = False
        config.get_text_config().pad_token_id = None  # Some models would look for that token among the inputs.
        sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            model = kind.from_config(config, dtype=job.dtype, attn_implementation=meta_kernels.ATTENTION).train()
        model.loss_function = meta_kernels.loss_for(
            lambda grad: runtime_of(sharded_weights(model)[0]).recorder.track(grad)
        )
        if job.checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
            enable({"use_reentrant": False})
        return model

    def _compiled(self, model: Any, job: Job) -> Any:
        """Compile the model so that its blocks recompute their activations.

        A recording of such a step also shows how much memory keeping the activations would take.
        """
        options: dict[str, Any] = {"compiler": "aot_eager", "stage": job.stage, "tile_tokens": job.tile_tokens}
        options |= {"sequence_parallel": job.sequence_parallel, "experts": job.experts}
        options |= {"activations": "recompute"} if find_blocks(model) else {}
        if job.replicas > 1:
            shape = (job.replicas, job.ranks // job.replicas)
            options["mesh"] = init_device_mesh("cpu", shape, mesh_dim_names=(REPLICATE, SHARD))
        if job.autocast and job.dtype != torch.float32 and model.get_input_embeddings().weight.requires_grad:
            _as_under_autocast(model)
        return torch.compile(model, backend="zero3", options=options)


@contextlib.contextmanager
def fake_world(ranks: int) -> Iterator[None]:
    compat.distributed.register_fake_backend()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _trainable(model: Any, job: Job) -> Any:
    if job.lora:
        import peft  # Only `--lora` needs it.

        config = peft.LoraConfig(r=job.lora, target_modules=list(job.lora_targets) or "all-linear")
        with torch.device("meta"):
            model = peft.inject_adapter_in_model(config, model).to(job.dtype)
    for pattern in job.freeze:
        found = [p for name, p in model.named_parameters() if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not found:
            raise ValueError(f"--freeze {pattern} matches no module or parameter")
        for param in found:
            param.requires_grad_(False)
    if not any(param.requires_grad for param in model.parameters()):
        raise ValueError("--freeze leaves nothing to train")
    return model


def _as_under_autocast(model: Any) -> None:
    """Imitate autocast, which the meta device lacks, on a model that was built in the narrow dtype.

    Under real autocast the master weights are float32. So the embeddings' output is float32, and so are the hidden
    states until a matrix product casts them.
    """

    def widen(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
        return inner(*args, **kwargs).float()

    def narrow(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        dtype = next(module.parameters()).dtype
        casts = [arg.to(dtype) if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args]
        return inner(*casts, **kwargs)

    for module in model.modules():
        if any(param.ndim > 1 for param in module.parameters(recurse=False)):
            wrap.wrap(module, "_forward_inside_dry_run", widen if isinstance(module, nn.Embedding) else narrow)
