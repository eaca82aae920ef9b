"""Which parameters move together."""

from __future__ import annotations

import fnmatch

from torch import Tensor, nn

from zcompile.options import Options
from zcompile.runtime.records import Unit
from zcompile.runtime.tiled_loss import is_language_model

_BUCKETS_KEPT = 4


def wire_bytes(module: nn.Module, options: Options) -> int:
    narrow = options.param_dtype.itemsize if options.param_dtype else 16
    return sum(param.numel() * min(param.itemsize, narrow) for param in module.parameters())


def reach(root: nn.Module, options: Options, bucket_bytes: int) -> int:
    """A few buckets, or the largest repeated block, so that its recomputation and its backward pass share a gather."""
    stacks = (module for module in root.modules() if isinstance(module, nn.ModuleList | nn.Sequential))
    blocks = (wire_bytes(block, options) for stack in stacks if len(stack) > 1 for block in stack.children())
    return max([_BUCKETS_KEPT * bucket_bytes, *blocks])


def assign_units(root: nn.Module, prefix: str, options: Options, size: int) -> dict[Tensor, Unit]:
    """A unit is a leaf module's parameters, or up to a bucket of one module's own."""
    units: dict[Tensor, Unit] = {}
    read_at_once = {module for module in tiled(root, options, prefix) if not is_language_model(module)}
    for name, module in root.named_modules(prefix=prefix):
        leaf = _is_leaf(name, module, options) or module in read_at_once
        unit, filled = Unit(leaf), 0
        for param in module.parameters(recurse=leaf):
            if not leaf and filled >= size and param.nbytes >= size // 16:
                unit, filled = Unit(), 0
            units.setdefault(param, unit)
            filled += param.nbytes
    return units


def check_patterns(root: nn.Module, options: Options) -> None:
    for option in ("leaf_modules", "fp32_modules", "tile_modules"):
        for pattern in getattr(options, option) or ():
            if not matches_any(pattern, root):
                raise ValueError(f"{option} has {pattern!r}, which matches no module of {type(root).__name__}.")
    if options.tile_modules and not options.tile_tokens:
        raise ValueError("tile_modules needs tile_tokens, the number of tokens in a tile.")
    if options.tile_tokens and not tiled(root, options):
        raise ValueError(f"tile_tokens finds no MLP and no loss in {type(root).__name__}. Name some in tile_modules.")


def tiled(root: nn.Module, options: Options, prefix: str = "") -> list[nn.Module]:
    """The modules to run in tiles; a language model stands for its loss. An expert's tokens are few already."""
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


def _is_leaf(name: str, module: nn.Module, options: Options) -> bool:
    if options.leaf_modules is not None:
        return any(matches(leaf, name, module) for leaf in options.leaf_modules)
    return holds_experts(name, module)


def matches(leaf: type | str, name: str, module: nn.Module) -> bool:
    if isinstance(leaf, type):
        return isinstance(module, leaf)
    return leaf == type(module).__name__ or fnmatch.fnmatchcase(name, leaf) or fnmatch.fnmatchcase(name, f"*.{leaf}")


def matches_any(leaf: type | str, root: nn.Module) -> bool:
    return any(matches(leaf, name, module) for name, module in root.named_modules())


def holds_experts(name: str, module: nn.Module) -> bool:
    """Whether `module` is a set of experts: stacked in its own parameters, or as several children of one kind."""
    children = [child for child in module.children() if any(True for _ in child.parameters())]
    alike = len(children) > 1 and len({type(child) for child in children}) == 1
    labels = [name.rpartition(".")[2], type(module).__name__, *([type(children[0]).__name__] if alike else [])]
    return (alike or not children) and any("expert" in label.lower() for label in labels)
