"""This module finds a model's blocks and its regions.

Each region is compiled separately. Regions of the same *kind*, which have the same classes of submodules and the same
names and shapes of parameters, can share a graph.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from torch import nn
from torch.nn.parameter import is_lazy

from zcompile import compat
from zcompile.transforms.selection import holds_experts

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_regions(root: nn.Module) -> dict[nn.Module, Hashable]:
    """Return each region with its kind.

    The regions are the outermost repeated blocks, and the largest modules beside those blocks. Single layers are left
    out, as is the code that calls the blocks. A model with no repeated block has no regions.
    """
    regions: dict[nn.Module, Hashable] = {}
    _collect("", root, regions)
    return regions


def find_blocks(root: nn.Module, prefix: str = "") -> dict[nn.Module, str]:
    """Return each block with its name.

    A member of a container is a block if the container has another member of the same kind. A member that is not
    repeated is a block only if it holds no blocks itself and is not a set of experts.
    """
    if holds_experts(prefix, root):
        return {}
    blocks: dict[nn.Module, str] = {}
    members = {child: _kind(child) for child in root.children() if isinstance(root, _CONTAINERS) and _is_block(child)}
    counts = Counter(members.values())
    for key, child in root.named_children():
        name = f"{prefix}.{key}".lstrip(".")
        inner = {} if counts[members.get(child)] > 1 else find_blocks(child, name)
        blocks |= inner or ({child: name} if child in members and not holds_experts(name, child) else {})
    return blocks


def _collect(name: str, module: nn.Module, regions: dict[nn.Module, Hashable]) -> bool:
    """Add the regions inside `module` to `regions`, and say whether `module` holds repeated blocks."""
    if holds_experts(name, module) or _is_left_alone(module):
        return False
    children = dict(module.named_children())
    kinds = {
        child: _kind(child) for child in children.values() if isinstance(module, _CONTAINERS) and _is_region(child)
    }
    counts = Counter(kinds.values())
    repeated = {child: kind for child, kind in kinds.items() if counts[kind] > 1}
    beside = [c for key, c in children.items() if c not in repeated and not _collect(key, c, regions)]
    if len(beside) == len(children):
        return False
    regions |= repeated
    while beside:
        if not _is_called(child := beside.pop()):
            beside += child.children()
        elif _is_region(child) and next(child.children(), None) is not None:
            regions[child] = _kind(child)
    return True


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _is_block(module: nn.Module) -> bool:
    """Say whether `module` can be a block.

    A torch layer without submodules cannot: it is a single operator, so treating it as a block would gain nothing.
    """
    own = next(module.children(), None) is not None or not type(module).__module__.startswith("torch.")
    return own and _is_called(module) and next(module.parameters(), None) is not None


def _is_region(module: nn.Module) -> bool:
    return _is_block(module) and not _is_left_alone(module)


def _is_left_alone(module: nn.Module) -> bool:
    """Say whether the user has compiled the module by itself, or has kept it from being compiled."""
    return compat.dynamo.is_compiled(module) or compat.dynamo.is_disabled(module)


def _kind(module: nn.Module) -> Hashable:
    shapes = tuple((name, is_lazy(param) or param.shape) for name, param in module.named_parameters())
    return tuple(type(part).__qualname__ for part in module.modules()), shapes
