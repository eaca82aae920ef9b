"""This module implements the `activations` option. At each call, a block keeps or drops its activations by the plan.

The choice is made around a block's compiled graphs and never inside them, so a new plan needs no recompile.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zcompile import compat, compiler
from zcompile.options import Options
from zcompile.planning.trace import Activations, BlockCall
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.offload import Parked
from zcompile.runtime.state import ModelState
from zcompile.tensor.subclass import weight_of
from zcompile.transforms import kv_cache, wrap
from zcompile.transforms.blocks import find_blocks
from zcompile.transforms.recompute import Block, Hook, Recomputation
from zcompile.transforms.snapshot import replacing_hooks

_ATTRIBUTE = "_activations"


def check(root: nn.Module, options: Options) -> None:
    if options.activations != "keep" and not find_blocks(root):
        raise ValueError(
            f"activations={options.activations!r} finds no block in {type(root).__name__}. A block is a member of a "
            "ModuleList or Sequential that is more than one of torch's own layers."
        )


def install(root: nn.Module, prefix: str, options: Options) -> None:
    if options.activations == "keep":
        return
    blocks = find_blocks(root, prefix)
    for module, name in blocks.items():
        if not is_managed(module):
            vars(module)[_ATTRIBUTE] = Block(name)
            wrap.wrap(module, "_forward_inside_activations", _forward)
    for module in root.modules():
        if kv_cache.makes_cache(module, blocks):
            around = functools.partial(_without_cache, kv_cache.argument_names(module))
            wrap.wrap(module, "_forward_without_cache", around)


def is_managed(module: nn.Module) -> bool:
    return isinstance(vars(module).get(_ATTRIBUTE), Block)


def unmanaged(module: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context in which a block runs as it would without the option."""
    return module._activations.entered(None) if is_managed(module) else contextlib.nullcontext()


def _without_cache(names: list[str], model: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled():
        return inner(*args, **kwargs)
    return kv_cache.without_default(names, model, inner, args, kwargs)


def _forward(module: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled() or module._activations.running:
        return inner(*args, **kwargs)
    if not compiler.is_compiling():
        return _call_eagerly(module, inner, args, kwargs)
    # A graph that contains the whole block cannot follow the plan. So it recomputes, which needs the least memory.
    own = module.training and getattr(module, "gradient_checkpointing", False)
    if own or kv_cache.has_cache([*args, *kwargs.values()]):
        return inner(*args, **kwargs)
    return checkpoint(inner, *args, use_reentrant=False, **kwargs)


for _function in (_forward, _without_cache, kv_cache.without_default):
    compat.dynamo.only_inlined(_function.__code__)


def call(module: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the block `module` as `inner(*args, **kwargs)`, and keep or drop its activations as the plan says."""
    if not torch.is_grad_enabled():
        return inner(*args, **kwargs)
    block = module._activations
    outer = compat.autograd.saved_tensors_hooks()
    weight = next(filter(None, map(weight_of, module.parameters())), None)
    in_checkpoint = compat.autograd.in_backward() or (outer and outer[0].__module__ == checkpoint.__module__)
    if weight is None or in_checkpoint or not compat.autograd.allows_saved_tensors_hooks():
        with block.entered(None):
            return inner(*args, **kwargs)
    runtime = runtime_of(weight)
    tables = compat.modules.module_tables(module)
    first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    nbytes = 0 if first is None or first.layout != torch.strided else first.nbytes
    record = BlockCall(weight.id, Activations.KEEP, *_range(weight.model), nbytes)
    record.mode = mode = runtime.budget.activations_for(record)
    if mode < Activations.SELECTIVE and kv_cache.has_cache([*args, *kwargs.values()]):
        _keep(record, block, "it is given a KV cache. Pass use_cache=False")
    earlier = runtime.offload.last_parked
    runtime.offload.last_parked = None
    before = runtime.recorder.enter_block(record, first)
    with replacing_hooks(tables, functools.partial(Hook, block)), runtime.recorder.running(record):
        if record.mode >= Activations.SELECTIVE:
            with block.entered(None):
                output = inner(*args, **kwargs)
            results = _measure(runtime, record, output, before)
        else:
            again = Recomputation(block, runtime, tables, (args, kwargs))
            parked = runtime.offload.park(first) if mode is Activations.OFFLOAD and not outer else None
            output = again.run(inner, args, kwargs)
            results = _measure(runtime, record, output, before)
            if obstacle := again.obstacle():
                _keep(record, block, obstacle)
            else:
                again.drop(parked, outer)
            if parked:
                parked.leave()
    runtime.recorder.mark_block(record)
    # The hook outlives the backward pass, so it holds the runtime and the offloaded inputs by weak references.
    resume = functools.partial(_resume, weakref.ref(runtime), record, [runtime.offload.last_parked, earlier])
    for result in results:
        if result.grad_fn is not None:
            result.register_hook(resume)
    return output


# Dynamo is not active when the backward pass recomputes the block, so it must not be active in the first run either.
_call_eagerly = compiler.disable(call)


def _range(model: ModelState) -> tuple[Activations, Activations]:
    if model.options.activations == "recompute":
        return Activations.RECOMPUTE, Activations.RECOMPUTE
    least = Activations.OFFLOAD if model.comm.streams.has_queues else Activations.RECOMPUTE
    return least, least if model.budget == "min" else Activations.KEEP


def _keep(record: BlockCall, block: Block, reason: str) -> None:
    record.mode = record.least = record.most = Activations.KEEP
    # The warning names the block's container, so that Python shows it once for all blocks in that container.
    stack = block.name.rpartition(".")[0] or block.name
    warnings.warn(f"A block of {stack} keeps its activations, because {reason}.", stacklevel=1)


def _measure(runtime: Runtime, record: BlockCall, output: Any, before: int) -> list[Tensor]:
    results = [leaf for leaf in compat.tensors.flatten(output)[0] if isinstance(leaf, Tensor)]
    record.saved = runtime.recorder.saved_in_block(results, before)
    if record.mode is Activations.SELECTIVE:
        record.saved += record.products
    return results


def _resume(runtime: weakref.ref[Runtime], record: BlockCall, due: list[weakref.ref[Parked] | None], _: Tensor) -> None:
    """Start to copy offloaded inputs back to the device, as a block's backward pass begins.

    `due` refers to the input of this block and the input of the block before it.
    """
    for ref in due:
        if parked := ref and ref():
            parked.prefetch()
    if due and (living := runtime()):
        living.recorder.mark_block(record)
    due.clear()
