"""Finds the stack of a model, and refuses one that would be wrong on slices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.parallel.sequence.attention import is_attention, names_used_by
from zcompile.transforms import kv_cache
from zcompile.transforms.blocks import find_blocks
from zcompile.transforms.snapshot import Snapshot, replacing_hooks

PROBE_TOKENS = 5
_POISONED = PROBE_TOKENS // 2
# By a part of the name of one of torch's own classes, or of a base class.
_MIXING = {
    "RNN": "is recurrent",
    "Conv": "is a convolution over time",
    "Pool": "pools over tokens",
    "_NormBase": "normalizes over tokens",
    "MultiheadAttention": "attends without transformers' AttentionInterface",
}


class Stack(NamedTuple):
    backbone: nn.Module
    name: str  # of the list of blocks, within the backbone


def find_stack(root: nn.Module) -> Stack:
    """The longest list of blocks in a model that takes tokens, and so not a vision tower's."""
    stacks: dict[Stack, int] = {}
    for block, name in find_blocks(root).items():
        path = name.split(".")[:-1]
        owners = [(root.get_submodule(".".join(path[:depth])), depth) for depth in range(len(path))]
        owner, depth = next((pair for pair in reversed(owners) if kv_cache.is_library_model(pair[0])), (None, 0))
        if owner is not None and "input_ids" in kv_cache.argument_names(owner):
            stack = Stack(owner, ".".join(path[depth:]))
            stacks[stack] = stacks.get(stack, 0) + sum(param.numel() for param in block.parameters())
    if not stacks:
        raise ShardingError(f"sequence_parallel needs a Hugging Face text model, and {type(root).__name__} has none.")
    return max(stacks, key=stacks.__getitem__)


def check(stack: Stack) -> None:
    """What can be told without running the blocks."""
    backbone: Any = stack.backbone
    modules = dict(backbone.get_submodule(stack.name).named_modules(prefix=stack.name))
    for name, module in modules.items():
        bases = " ".join(base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch.nn."))
        for fault in (fault for part, fault in _MIXING.items() if part in bases):
            refuse(name, module, fault)
        if is_attention(module) and "arange" in names_used_by(module):
            refuse(name, module, "counts positions by itself")
        if "CrossAttention" in type(module).__name__ or name.endswith(("crossattention", "cross_attn", "encoder_attn")):
            refuse(name, module, "attends to another sequence")
    if not any(map(is_attention, modules.values())):
        refuse(*list(modules.items())[1], "has no attention that goes through transformers' AttentionInterface")
    if any(getattr(module, "layerdrop", 0) for module in backbone.modules()):
        refuse(*list(modules.items())[1], "is skipped at random, by layerdrop")


def probe(name: str, block: nn.Module, hidden: Tensor, run: Callable[[Tensor], Any]) -> None:
    """Make one token NaN, and `run` the block with its attention cut. If another becomes NaN, a layer mixes tokens.

    That finds what no list of classes would, such as a mean over time. It leaves no trace, and calls no user's hook.
    """
    tables, suspects = compat.module_tables(block), list[tuple[str, nn.Module]]()

    def watch(name: str, module: nn.Module, args: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) else output
        if isinstance(first, Tensor) and first.isnan().sum() * PROBE_TOKENS > first.numel():
            suspects.append((name, module))

    poisoned = hidden.detach().clone()
    poisoned[:, _POISONED] = torch.nan
    with replacing_hooks(tables, lambda hook: _nothing), Snapshot(tables, hidden.device).restored(), torch.no_grad():
        for inner, module in block.named_modules(prefix=name):
            module.register_forward_hook(functools.partial(watch, inner))
        try:
            output = run(poisoned)
        except (RuntimeError, TypeError) as error:
            if isinstance(error, ShardingError | torch.OutOfMemoryError):
                raise
            refuse(name, block, f"fails on a part of a sequence ({error})")
    spread = (output[0] if isinstance(output, tuple) else output).isnan().any(-1).any(0)
    if spread.sum() > spread[_POISONED] and hidden.isfinite().all():
        refuse(*(*suspects, (name, block))[0], "mixes tokens outside attention")


def refuse(name: str, module: nn.Module, fault: str) -> NoReturn:
    raise ShardingError(
        f"sequence_parallel cannot split this model: {name} ({type(module).__name__}) {fault}, and so would be wrong "
        'on a slice of the tokens. Use activations="auto" and tile_tokens without it.'
    )


def _nothing(*args: Any) -> None:
    """Stands in for a hook."""
