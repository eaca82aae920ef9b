"""This module finds the modules that an option applies to, from the option's patterns or from its default."""

from __future__ import annotations

import fnmatch
from typing import Any

from torch import nn

from zcompile import compat
from zcompile.options import Options
from zcompile.transforms.tiled_loss import is_causal, is_language_model


def check_patterns(root: nn.Module, options: Options) -> None:
    for option in ("leaf_modules", "fp32_modules", "tile_modules"):
        for pattern in getattr(options, option) or ():
            if not matches_any(pattern, root):
                raise ValueError(f"{option} has {pattern!r}, which matches no module of {type(root).__name__}.")
    if options.tile_modules and not options.tile_tokens:
        raise ValueError("tile_modules needs tile_tokens, the number of tokens in a tile.")
    if options.tile_tokens and not tiled(root, options):
        raise ValueError(f"tile_tokens finds no MLP and no loss in {type(root).__name__}. Name some in tile_modules.")
    for module in tiled(root, options):
        if reason := _why_not_tiled(module):
            raise ValueError(f"{type(module).__name__} cannot be tiled: {reason}. Leave it out of tile_modules.")


def _why_not_tiled(module: Any) -> str:
    language = is_language_model(module)
    if language and not is_causal(module.loss_function):
        return "it has a loss_function of its own"
    part = module.lm_head if language else module
    if any(map(compat.distributed.is_dtensor, part.parameters())):
        return "tensor parallelism has split it"
    if any(hasattr(layer, "track_running_stats") for layer in part.modules()):
        return "it normalizes over the batch"
    return ""


def tiled(root: nn.Module, options: Options, prefix: str = "") -> list[nn.Module]:
    """Return the modules to run in tiles.

    A language model in the result means that its head and loss are tiled. The modules inside a set of experts are
    skipped, because each expert already gets few tokens.
    """
    found: dict[str, nn.Module] = {}
    skipped: tuple[str, ...] = ()
    for name, module in root.named_modules(prefix=prefix) if options.tile_tokens else ():
        if name.startswith(skipped):
            continue
        if options.tile_modules is not None:
            chosen = any(matches(pattern, name, module) for pattern in options.tile_modules)
        else:
            routed = any(holds_experts(*pair) for pair in module.named_modules(prefix=name))
            chosen = is_language_model(module) or (type(module).__name__.endswith("MLP") and not routed)
        if chosen:
            found[name] = module
        if holds_experts(name, module) or (chosen and not is_language_model(module)):
            skipped += (f"{name}." if name else "",)
    return list(found.values())


def matches(leaf: type | str, name: str, module: nn.Module) -> bool:
    if isinstance(leaf, type):
        return isinstance(module, leaf)
    return leaf == type(module).__name__ or fnmatch.fnmatchcase(name, leaf) or fnmatch.fnmatchcase(name, f"*.{leaf}")


def matches_any(leaf: type | str, root: nn.Module) -> bool:
    return any(matches(leaf, name, module) for name, module in root.named_modules())


def holds_experts(name: str, module: nn.Module) -> bool:
    """Say whether `module` is a set of experts: stacked in its own parameters, or as several children of one kind."""
    children = [child for child in module.children() if any(True for _ in child.parameters())]
    alike = len(children) > 1 and len({type(child) for child in children}) == 1
    labels = [name.rpartition(".")[2], type(module).__name__, *([type(children[0]).__name__] if alike else [])]
    return (alike or not children) and any("expert" in label.lower() for label in labels)
