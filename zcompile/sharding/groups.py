"""This module decides which parameters the eager path gathers and reduces together, as one `ParamGroup`."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from zcompile.options import Options
from zcompile.planning.buckets import Cutter
from zcompile.runtime.state import ParamGroup
from zcompile.tensor import packed
from zcompile.transforms.selection import holds_experts, matches, tiled
from zcompile.transforms.tiled_loss import is_language_model


def wire_bytes(module: nn.Module, options: Options) -> int:
    return sum(_wire_bytes(param, options) for param in module.parameters())


def _wire_bytes(param: Tensor, options: Options) -> int:
    if parts := packed.parts(param):
        return sum(part.nbytes for part in parts.values()) + param.nbytes * packed.is_4bit(param)
    return 0 if is_lazy(param) else param.numel() * options.wire_dtype(param.dtype).itemsize


def block_bytes(root: nn.Module, options: Options) -> int:
    """Estimate a block's wire bytes, as the largest member of any `ModuleList` or `Sequential` of several, or 0."""
    stacks = (module for module in root.modules() if isinstance(module, nn.ModuleList | nn.Sequential))
    return max(
        (wire_bytes(block, options) for stack in stacks if len(stack) > 1 for block in stack.children()), default=0
    )


def assign_groups(root: nn.Module, prefix: str, options: Options, size: int) -> dict[Tensor, ParamGroup]:
    """Give each parameter its group.

    All parameters of a leaf module form one group. Any other module's own parameters are cut into groups by the bucket
    size `size`.
    """
    groups: dict[Tensor, ParamGroup] = {}
    read_at_once = {module for module in tiled(root, options, prefix) if not is_language_model(module)}
    for name, module in root.named_modules(prefix=prefix):
        leaf = _is_leaf(name, module, options) or module in read_at_once
        group = ParamGroup(leaf)
        cutter = Cutter(size, riders=True)
        for param in module.parameters(recurse=leaf):
            if not leaf and cutter.add(_wire_bytes(param, options)):
                group = ParamGroup()
            groups.setdefault(param, group)
    return groups


def _is_leaf(name: str, module: nn.Module, options: Options) -> bool:
    if options.leaf_modules is not None:
        return any(matches(leaf, name, module) for leaf in options.leaf_modules)
    return holds_experts(name, module)
