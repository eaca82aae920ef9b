"""This module defines the engine that `zcompile.initialize` returns, with the DeepSpeed methods that loops use."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from zcompile import compat, compiler, files
from zcompile.backend.compile import compile_with
from zcompile.checkpoint.deepspeed.files import latest_tag
from zcompile.checkpoint.exporting import export_model, uncast_keys, unsharded_state
from zcompile.checkpoint.group import CheckpointGroup, checkpoint_runtime
from zcompile.checkpoint.library_keys import conversion_of_model
from zcompile.checkpoint.loading import load
from zcompile.checkpoint.safetensors import SINGLE
from zcompile.checkpoint.saving import save
from zcompile.comm import launchers
from zcompile.deepspeed import scaling
from zcompile.deepspeed.offloading import parts_to_offload
from zcompile.deepspeed.scaling import LossScale
from zcompile.deepspeed.settings import Settings
from zcompile.deepspeed.throughput import ThroughputTimer
from zcompile.deepspeed.unsupported import explanation
from zcompile.deepspeed.utils import fragments
from zcompile.errors import ConfigError
from zcompile.logs import announce, log
from zcompile.profiling import comm_log, describe_totals
from zcompile.reporting import report
from zcompile.runtime.context import runtime_of
from zcompile.runtime.step_times import RECENT_STEPS
from zcompile.sharding.contexts import accumulating, sharded_weights
from zcompile.sharding.offloaded import on_host
from zcompile.stores import places

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_Folder = str | os.PathLike[str]


class _Config(dict[str, Any]):
    """This is the value of `engine.config`, which stands for two configs at once.

    Indexing it reads the DeepSpeed config. Its attributes come from the model's own `config`, if the model has one.
    """

    def __init__(self, config: Mapping[str, Any], module: nn.Module) -> None:
        super().__init__(config)
        vars(self)["_module"] = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Otherwise a deep copy would copy the model's config.
            raise AttributeError(name)
        return getattr(self._module.config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module.config, name, value)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class Engine(nn.Module):
    def __init__(self, module: nn.Module, optimizer: Optimizer | None, scheduler: Any, settings: Settings) -> None:
        super().__init__()
        self.module = module
        self.optimizer = optimizer
        self.lr_scheduler = scheduler
        self._settings = settings
        self.training = module.training
        sharded = sharded_weights(module)[0].model
        self._options = sharded.options
        self.device = sharded.comm.device
        self.world_size = dist.get_world_size()
        self.global_rank = dist.get_rank()
        self.local_rank = launchers.local_rank(self.device)
        self._runtime = runtime_of(sharded)
        self._precision = sharded.options.param_dtype or settings.precision
        groups = sharded.comm.topology.size // sharded.options.sequence_parallel
        self._batch, self._micro_batch, self._accumulation = settings.batch_sizes(groups)
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self._scale = LossScale.from_section(settings.under("fp16.")) if self.fp16_enabled() else LossScale()
        self.tput_timer = ThroughputTimer(self._batch)
        self._boundary: bool | None = None
        self._norm: Tensor | None = None
        self._applied = self._accumulating = False
        self._offloaded = set[str]()
        self._offloading = contextlib.ExitStack()
        if optimizer is not None:
            fragments.optimizers.add(optimizer)
            self._set_gradient_factor(functools.partial(_gradient_factor, weakref.ref(self)))
            for name in ("offload_states", "reload_states"):  # A proxy keeps the optimizer from holding the engine.
                vars(optimizer)[name] = functools.partial(getattr(Engine, name), weakref.proxy(self))
            self._show_scale(overflow=False)
        # The tuple keeps `nn.Module` from registering this module as a second child with the same parameters.
        self._run: tuple[Any] = (module,)
        self._compiler = settings.options(module).get("compiler", self._options.compiler)
        if self._compiler:
            self.compile()

    def _set_gradient_factor(self, factor: Callable[[], float] | None) -> None:
        for model in {weight.model for weight in sharded_weights(self.module)}:
            model.grads.factor = factor

    def _show_scale(self, overflow: bool) -> None:
        """Give the optimizer the attributes that scripts read from DeepSpeed's wrapper around it."""
        if self.optimizer is not None:
            vars(self.optimizer).update(cur_scale=self._scale.scale, loss_scale=self._scale.scale, overflow=overflow)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            if not hasattr(self.module, name):
                lacking = f"Neither the engine nor its module has {name!r}."
                raise AttributeError(f"{lacking} {explanation(f'engine.{name}')}") from None
            return getattr(self.module, name)

    def compile(self, backend: str | None = None, compile_kwargs: dict[str, Any] | None = None) -> None:  # type: ignore[override]
        """Compile again with another compiler, or other arguments for `torch.compile`.

        If the config turns compiling off, only log a warning.
        """
        if not self._compiler:
            return announce("The config turns compiling off, so compile() does nothing.")
        name = "aot_eager" if backend == "eager" else backend or self._compiler
        self._run = (compile_with(self.module, {"compiler": name}, compile_kwargs or {}),)

    @property
    def is_compiled(self) -> bool:
        return self._run[0] is not self.module

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return _Config(self._settings.config, self.module)

    # A step

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._settings.get("fp16.enabled") and self._settings.get("fp16.auto_cast"):
            args = compat.tensors.map_tensors(lambda x: x.half() if x.is_floating_point() else x, args)
        if not compiler.is_compiling() and self.training and torch.is_grad_enabled():
            self.tput_timer.start()
        return self._run[0](*args, **kwargs)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Run a backward pass, and return the loss, divided by the accumulation steps if `scale_wrt_gas` is true."""
        self._require_optimizer()
        share = loss / self._accumulation if scale_wrt_gas else loss
        syncing = contextlib.nullcontext() if self.is_gradient_accumulation_boundary() else self.no_sync()
        with syncing, scaling.prepared_loss(self._scale.scale, self._accumulation):
            (share.float() * self._scale.scale).backward(retain_graph=retain_graph)
        return share

    def scale(self, loss: Tensor) -> Tensor:
        """Scale the loss, for a loop that calls `backward()` on the result itself."""
        return scaling.scaled(loss, self._scale.scale)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """End a micro-batch, and update the weights if it is the last of an accumulation.

        An update clips the gradients, steps the optimizer and the scheduler, and clears the gradients. After an
        overflow, neither the optimizer nor the scheduler steps.
        """
        optimizer = self._require_optimizer()
        self._applied = False
        if self.is_gradient_accumulation_boundary():
            self.reload_states()
            self._applied = self._unscale_and_clip(optimizer)
            if self._applied:
                optimizer.step()
                if self.lr_scheduler is not None:
                    self.lr_scheduler.step(**lr_kwargs or {})
            optimizer.zero_grad()
            self.module.zero_grad()
            self._scale.update(overflow=not self._applied)
            self._show_scale(overflow=not self._applied)
            self.skipped_steps += not self._applied
            self.global_steps += 1
            self.global_samples += self._batch
            self._report()
        self._accumulating = not self.is_gradient_accumulation_boundary()
        self.tput_timer.batch_size = self._batch
        self.tput_timer.stop(global_step=not self._accumulating)
        self.micro_steps += 1

    def _unscale_and_clip(self, optimizer: Optimizer) -> bool:
        """Unscale and clip the gradients. Return False instead if an overflow means that the step must be skipped."""
        grads = [param.grad for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
        excess = self._scale.scale if grads else 1
        self._norm = norm = nn.utils.get_total_norm(grads) / excess
        checks = self.fp16_enabled() or (
            self.bfloat16_enabled() and self._settings.get("bf16.check_grad_overflow", True)
        )
        if checks and not norm.isfinite():
            return False
        limit = self.gradient_clipping()
        if grads and (limit or excess != 1):
            factor = (limit / (norm + 1e-6)).clamp(max=1) if limit else torch.ones_like(norm)
            with torch.no_grad():
                compat.tensors.foreach_mul_(grads, factor / excess)
        return True

    def _require_optimizer(self) -> Optimizer:
        if self.optimizer is None:
            raise ConfigError("Training needs an optimizer. Name one in the config, or pass optimizer= to initialize.")
        return self.optimizer

    def _report(self) -> None:
        every = self._settings.get("steps_per_print", 0)
        logger = self._settings.under("comms_logger.")
        due = bool(every) and self.global_steps % every == 0
        if due and not self.global_rank:
            print(f"step={self.global_steps}, skipped={self.skipped_steps}, lr={self.get_lr()}", flush=True)
        breakdown_is_due = self.global_steps % (every or RECENT_STEPS) == 0
        if self._settings.get("wall_clock_breakdown") and breakdown_is_due and not self.global_rank:
            report(self.module)
        if logger.get("enabled") and (due or logger.get("verbose") or not every) and not self.global_rank:
            asked = [name.replace("_", "") for name in logger.get("prof_ops", ())]
            for kind, totals in comm_log.summary().items():
                if logger.get("prof_all", True) or any(kind.replace("_", "") in name for name in asked):
                    print(f"{kind} by step {self.global_steps}: {describe_totals(totals)}", flush=True)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients. From stage 2 on this does nothing in mid-accumulation, as in DeepSpeed."""
        if not (self._accumulating and self.zero_optimization_stage() >= 2):
            self.module.zero_grad(set_to_none)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with accumulating(self.module):
            yield

    def is_gradient_accumulation_boundary(self) -> bool:
        return (self.micro_steps + 1) % self._accumulation == 0 if self._boundary is None else self._boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the batch size by changing the accumulation steps. The micro-batch size stays."""
        per_step = self._batch // self._accumulation
        if train_batch_size < 1 or train_batch_size % per_step:
            raise ValueError(f"{train_batch_size} is no multiple of {per_step}, the micro-batches of all ranks.")
        self._batch = train_batch_size
        self._accumulation = train_batch_size // per_step

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Change the micro-batch size, and with it the batch size. The accumulation steps stay."""
        if micro_batch_size < 1:
            raise ValueError(f"A micro-batch cannot have {micro_batch_size} samples.")
        self._batch = self._batch // self._micro_batch * micro_batch_size
        self._micro_batch = micro_batch_size

    # Memory

    def empty_partition_cache(self) -> None:
        """Free the unsharded weights that this rank has retained. They are gathered again when needed."""
        for weight in sharded_weights(self.module):
            if not weight.pin_count:
                weight.shard.retain(None)
        self._runtime.comm.streams.empty_cache()

    def offload_states(
        self, include: Iterable[str] | None = None, device: str = "cpu", pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:  # fmt: skip
        """Move state to the host until `reload_states` or the next update.

        `pin_memory` and `non_blocking` are ignored: the host memory is always pinned, and the copies always block.
        """
        parts = self._offloaded | parts_to_offload(include, device)
        if parts != self._offloaded:
            self.reload_states()
            optimizers = [self.optimizer] if self.optimizer and "optimizer" in parts else []
            self._offloading.enter_context(on_host(self.module, optimizers, "weights" in parts, "gradients" in parts))
            self._offloaded = parts

    def reload_states(self, non_blocking: bool = False) -> None:
        self._offloaded = set()
        self._offloading.close()

    def destroy(self) -> None:
        """Free the optimizer's state and the gradients. The model stays sharded, and can be initialized again."""
        if self.optimizer is not None:
            self.optimizer.state.clear()
        self.reload_states()
        self.module.zero_grad()
        self.optimizer = self.lr_scheduler = None
        self._set_gradient_factor(None)
        self.empty_partition_cache()

    # Queries

    def was_step_applied(self) -> bool:
        return self._applied

    def get_global_grad_norm(self) -> float | None:
        """Return the norm of the last update's gradients, before clipping."""
        return None if self._norm is None else self._norm.item()

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def loss_scale(self) -> float:
        return self._scale.scale

    def gradient_clipping(self) -> float:
        return self._settings.get("gradient_clipping", 1.0)

    def train_batch_size(self) -> int:
        return self._batch

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_stage(self) -> int:
        return self._settings.get("zero_optimization.stage", 0)

    def fp16_enabled(self) -> bool:
        return self._precision == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._precision == torch.bfloat16

    # Weights and files

    def module_state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:  # fmt: skip
        """Return the model's state dict. Its tensors are sharded, and reading one gives the unsharded value."""
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name in self._frozen() if exclude_frozen_parameters else ():
            state.pop(prefix + name, None)
        return state

    def _frozen(self) -> set[str]:
        return {name for name, param in self.module.named_parameters(remove_duplicate=False) if not param.requires_grad}

    def _consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """Return unsharded weights on the first rank's host, in the dtype that the model computes in.

        Other ranks get None.
        """
        split = checkpoint_runtime(self.module) is not self._runtime
        if self.global_rank and not (split and self._runtime.client.rank == 0):
            return None
        left_out = self._frozen() if exclude_frozen_parameters else set()
        state = unsharded_state(self.module, self._precision, left_out)
        return None if self.global_rank else state

    _zero3_consolidated_16bit_state_dict = _consolidated_16bit_state_dict

    def save_checkpoint(
        self,
        save_dir: _Folder,
        tag: object = None,
        client_state: Any = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Save a checkpoint into `save_dir/tag`.

        The gradients of an unfinished accumulation are not saved, so a resumed job starts that accumulation again.
        """
        if exclude_frozen_parameters:
            log.warning("A checkpoint always holds frozen weights too, whatever exclude_frozen_parameters says.")
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        folder = places.locate(save_dir)
        if save_latest and not files.stays_inside(tag):
            raise ValueError(f"The tag {tag} leads outside {folder}. Pass its parent as the folder.")
        counters = {name: getattr(self, name) for name in _COUNTERS}
        counters["micro_steps"] -= self.micro_steps % self._accumulation
        state = {
            "counters": counters,
            "scale": {name: getattr(self._scale, name) for name in ("scale", "overflows", "calm")},
            "scheduler": self.lr_scheduler and self.lr_scheduler.state_dict(),
            "client": client_state or {},
        }
        node_local = self._settings.get("checkpoint.use_node_local_storage", False)
        save(folder / tag, self.module, self.optimizer, state, keep=1, node_local=node_local)

        def point() -> None:
            with places.replacing(folder / "latest") as unfinished:
                unfinished.write_text(tag, encoding="utf-8")

        if save_latest:
            group = CheckpointGroup(checkpoint_runtime(self.module), "saving a checkpoint")
            (group.each if node_local and isinstance(folder, Path) else group.first)(point)
        return True

    def load_checkpoint(
        self, load_dir: _Folder, tag: object = None, load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True, load_module_only: bool = False,
    ) -> tuple[str | None, Any]:  # fmt: skip
        """Load a checkpoint that zcompile or DeepSpeed wrote.

        Return its path and `client_state`. Return `(None, None)` if no tag is given and `load_dir` names no latest tag.
        """
        folder = places.locate(load_dir)
        if tag is None:
            tag = latest_tag(folder, self._settings.get("checkpoint.load_universal", False))
        if tag is None:
            log.warning("There is no %s, so nothing was loaded. Pass a tag to name one.", folder / "latest")
            return None, None
        place = folder / str(tag)
        optimizer = self.optimizer if load_optimizer_states and not load_module_only else None
        state = load(place, self.module, optimizer, load_module_strict)
        if not (isinstance(state, dict) and state.keys() >= {"counters", "scale", "scheduler", "client"}):
            return str(places.for_user(place)), state  # `zcompile.save_checkpoint` wrote this checkpoint.
        if not load_module_only:
            vars(self).update(state["counters"])
            if self._scale.window:
                vars(self._scale).update(state["scale"])
                self._show_scale(overflow=False)
            if load_lr_scheduler_states and self.lr_scheduler is not None and state["scheduler"] is not None:
                self.lr_scheduler.load_state_dict(state["scheduler"])
        return str(places.for_user(place)), state["counters"] | state["client"]

    def save_16bit_model(
        self, save_dir: _Folder, save_filename: str | None = None, exclude_frozen_parameters: bool = False
    ) -> bool:
        """Write the unsharded weights in the dtype that the model computes in.

        The format is safetensors by default. If `save_filename` names another kind of file, `torch.save` writes it.
        """
        folder = places.locate(save_dir)
        if save_filename and save_filename != SINGLE:
            self._save_named(folder, save_filename, exclude_frozen_parameters)
            return True
        group = CheckpointGroup(checkpoint_runtime(self.module), "exporting a model")
        dtype = self._precision
        export_model(group, self.module, folder, dtype, exclude_frozen_parameters, uncast_keys(self.module))
        return True

    def _save_named(self, folder: places.Place, name: str, trainable_only: bool) -> None:
        path = folder / name
        if path.suffix == ".safetensors":
            raise ConfigError(f"Safetensors are written as {SINGLE}, not as {path.name}. Leave save_filename out.")
        if checkpoint_runtime(self.module) is not self._runtime:
            raise ConfigError("A model split by tensor parallelism is saved as safetensors. Leave save_filename out.")

        def write() -> None:
            (folder / Path(name).parent).mkdir(parents=True, exist_ok=True)
            left_out = self._frozen() if trainable_only else set()
            state = unsharded_state(self.module, self._precision, left_out)
            if conversion := conversion_of_model(self.module):
                state = conversion(state)
            with places.replacing(path) as unfinished:
                torch.save(state, unfinished)

        CheckpointGroup(self._runtime, "saving the model").first(write)


def _gradient_factor(engine_ref: weakref.ref[Engine]) -> float:
    engine = engine_ref()
    return 1 if engine is None else scaling.gradient_factor(engine.loss_scale(), engine.gradient_accumulation_steps())
