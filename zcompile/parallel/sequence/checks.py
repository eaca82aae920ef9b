"""This module finds a model's list of blocks, and the code in them that would be wrong on a slice of the tokens."""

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


class WrongOnSliceError(ShardingError):
    """This error says that `module` would be wrong on a slice of the tokens."""

    module: nn.Module

    def __reduce__(self) -> Any:
        return ShardingError, self.args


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


def find_mixers(stack: Stack) -> list[nn.Module]:
    """Return the layers that visibly mix tokens, and refuse any visible fault that a mixer cannot mend.

    `trial.py` finds what shows only when the model runs.
    """
    backbone: Any = stack.backbone
    modules = dict(backbone.get_submodule(stack.name).named_modules(prefix=stack.name))
    layers = _layers(stack)
    mixers: dict[nn.Module, None] = {}
    for name, module in modules.items():
        if any("ALora" in type(variant).__name__ for variant in getattr(module, "lora_variant", {}).values()):
            refuse(name, module, "has an activated LoRA, which counts tokens from the end")
        if "CrossAttention" in type(module).__name__ or name.endswith(("crossattention", "cross_attn", "encoder_attn")):
            refuse(name, module, "attends to another sequence")
        if fault := _mixing(module):
            mixers[layers[module] if module in layers else refuse(name, module, fault)] = None
    if any(getattr(module, "layerdrop", 0) for module in backbone.modules()):
        refuse(*list(modules.items())[1], "is skipped at random, by layerdrop")
    return list(mixers)


def _mixing(module: nn.Module) -> str | None:
    """Say how `module` mixes tokens, other than by attention that can be split."""
    kind = type(module).__name__
    bases = " ".join(base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch.nn."))
    if is_attention(module) and "arange" in names_used_by(module):
        return "counts positions by itself"
    if kind.endswith("Indexer"):
        return "chooses which tokens to attend to"
    if kind.endswith(("Attention", "Mixer")) and not any(map(is_attention, module.modules())):
        return _MIXING["MultiheadAttention"]
    return next((fault for part, fault in _MIXING.items() if part in bases), None)


def layer_around(stack: Stack, module: nn.Module) -> nn.Module | None:
    return _layers(stack).get(module)


def _layers(stack: Stack) -> dict[nn.Module, nn.Module]:
    """Map each module inside a block to its *layer*: the module around it that the block itself calls.

    One of torch's own modules is no such layer, since the tokens may lie along any dimension of its input.
    """
    pending = [child for block in stack.backbone.get_submodule(stack.name).children() for child in block.children()]
    layers: dict[nn.Module, nn.Module] = {}
    while pending:
        module = pending.pop()
        if type(module).__module__.startswith("torch."):
            pending += module.children()
        else:
            layers |= dict.fromkeys(module.modules(), module)
    return layers


@contextlib.contextmanager
def naming_shape_errors(name: str, module: nn.Module, running: list[tuple[str, nn.Module]]) -> Iterator[None]:
    """Explain a shape error, which means that the code has combined a slice with the full sequence.

    The error names the last of the modules that are `running` by then, or else `module`.
    """
    try:
        yield
    except (IndexError, RuntimeError) as error:
        if type(error) not in (IndexError, RuntimeError) or not re.search("shape|size", str(error)):
            raise
        name, module = running[-1] if running else (name, module)
        refuse(name, module, f"fails on a part of a sequence ({error})")


def refuse(name: str, module: nn.Module, fault: str) -> NoReturn:
    error = WrongOnSliceError(
        f"sequence_parallel cannot split this model: {name} ({type(module).__name__}) {fault}, and so would be wrong "
        'on a slice of the tokens. Use activations="auto" and tile_tokens without it.'
    )
    error.module = module
    raise error
