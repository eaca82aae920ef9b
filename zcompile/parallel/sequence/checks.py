"""This module finds a model's list of blocks, and refuses the model if splitting its tokens would change the result."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from torch import nn

from zcompile.errors import ShardingError
from zcompile.parallel.sequence.attention import is_attention, names_used_by
from zcompile.transforms import kv_cache
from zcompile.transforms.blocks import find_blocks

# These layers mix tokens. A key matches a module if it occurs in the name of a `torch.nn` class in the module's MRO.
_MIXING = {
    "RNN": "is recurrent",
    "Conv": "is a convolution over time",
    "Pool": "pools over tokens",
    "_NormBase": "normalizes over tokens",
    "MultiheadAttention": "attends without transformers' AttentionInterface",
}


class Stack(NamedTuple):
    backbone: nn.Module
    name: str  # This is the name of the list of blocks within the backbone.


def find_stack(root: nn.Module) -> Stack:
    """Return the list of blocks that has the most parameters, among the models that take `input_ids`.

    Requiring `input_ids` rules out a vision tower.
    """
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
    """Refuse a stack with a fault that shows without running the model. `trial.py` finds the other faults."""
    backbone: Any = stack.backbone
    modules = dict(backbone.get_submodule(stack.name).named_modules(prefix=stack.name))
    for name, module in modules.items():
        bases = " ".join(base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch.nn."))
        for fault in (fault for part, fault in _MIXING.items() if part in bases):
            refuse(name, module, fault)
        if is_attention(module) and "arange" in names_used_by(module):
            refuse(name, module, "counts positions by itself")
        if type(module).__name__.endswith("Indexer"):
            refuse(name, module, "chooses which tokens to attend to")
        if any("ALora" in type(variant).__name__ for variant in getattr(module, "lora_variant", {}).values()):
            refuse(name, module, "has an activated LoRA, which counts tokens from the end")
        if "CrossAttention" in type(module).__name__ or name.endswith(("crossattention", "cross_attn", "encoder_attn")):
            refuse(name, module, "attends to another sequence")
    if not any(map(is_attention, modules.values())):
        refuse(*list(modules.items())[1], "has no attention that goes through transformers' AttentionInterface")
    if any(getattr(module, "layerdrop", 0) for module in backbone.modules()):
        refuse(*list(modules.items())[1], "is skipped at random, by layerdrop")


@contextlib.contextmanager
def naming_shape_errors(name: str, module: nn.Module) -> Iterator[None]:
    """Explain a shape error, which means that the code has combined a slice with the full sequence."""
    try:
        yield
    except (IndexError, RuntimeError) as error:
        if type(error) not in (IndexError, RuntimeError) or not re.search("shape|size", str(error)):
            raise
        refuse(name, module, f"fails on a part of a sequence ({error})")


def refuse(name: str, module: nn.Module, fault: str) -> NoReturn:
    raise ShardingError(
        f"sequence_parallel cannot split this model: {name} ({type(module).__name__}) {fault}, and so would be wrong "
        'on a slice of the tokens. Use activations="auto" and tile_tokens without it.'
    )
