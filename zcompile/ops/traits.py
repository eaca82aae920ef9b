"""This module classifies torch's operators by the traits that matter for sharding."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from zcompile import compat

_CONSTANT_LIKE = {"empty_like", "zeros_like", "ones_like", "full_like"}
_GEOMETRY_ONLY = _CONSTANT_LIKE | {"rand_like", "randn_like", "randint_like", "is_same_size", "is_pinned"}
_UNTAGGED_POINTWISE = _CONSTANT_LIKE | {"copy", "fill", "zero", "clone", "_to_copy", "masked_fill", "floor_divide"}
_FUSED = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}
_LAYERS = {"convolution", "embedding", "linear", "matmul", "tiled", "gemm_4bit"}
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


@dataclass(frozen=True, eq=False)
class Operator:
    op: compat.tensors.OpOverload
    name: str
    arguments: tuple[str, ...]
    written: frozenset[str]  # The operator writes to the arguments with these names.
    view: bool
    pointwise: bool  # Each element of the result follows from the same element of each argument.
    simple: bool  # It is pointwise, has at most one result, and writes to its first argument if it writes at all.
    listwise: bool  # It is applied to the n-th tensor of each list, for every n.
    geometry_only: bool  # It does not look at the values of its first argument.
    collective: bool  # It is one of torch.distributed's.
    norm: bool  # It takes a vector norm, or one for each tensor of a list.
    random: bool
    is_layer: bool  # A layer applies its weight with it, as with a matrix product or a convolution.
    hides_a_view: bool  # Its result may share an argument's memory, though its schema does not say so.

    @functools.cached_property
    def may_run_on_shards(self) -> bool:
        """Say whether some calls of the operator need no unsharded values.

        If not, the operator is either a view or a plain read.
        """
        return bool(self.written or self.pointwise or self.listwise or self.geometry_only or self.norm)

    @functools.cached_property
    def written_in_order(self) -> list[str]:
        return [name for name in self.arguments if name in self.written]

    @functools.cached_property
    def writes_only_first(self) -> bool:
        return self.written == set(self.arguments[:1])

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.arguments, args)) | kwargs

    def call(self, bound: dict[str, Any], positional: int) -> Any:
        """Call the operator with the arguments in `bound`, passing the first `positional` of them by position."""
        values = list(bound.values())
        return self.op(*values[:positional], **dict(list(bound.items())[positional:]))

    def columns(self, bound: dict[str, Any]) -> tuple[list[str], list[dict[str, Any]]]:
        """Return the names of the list arguments, and the *columns*.

        For a listwise operator, the n-th column holds the n-th item of each list. Any other operator has a single
        column, which holds all its arguments.
        """
        lists = [name for name, value in bound.items() if self.listwise and is_tensor_list(value)]
        return lists, [dict(zip(lists, column)) for column in zip(*(bound[name] for name in lists))] or [bound]

    def from_columns(self, bound: dict[str, Any], lists: list[str], columns: list[dict[str, Any]]) -> dict[str, Any]:
        """Return `bound` with the values from `columns` in it. This is the inverse of the method `columns`."""
        return bound | {name: [column[name] for column in columns] for name in lists} if lists else columns[0]

    def call_through(self, bound: dict[str, Any], positional: int, stand_in: Callable[[Any], Any], kind: type) -> Any:
        """Call the operator with `stand_in(tensor)` in place of each tensor of `kind`.

        If the operator returns a stand-in, the result has the original tensor in its place.
        """
        originals: dict[int, Any] = {}

        def noted(tensor: Any) -> Any:
            originals[id(plain := stand_in(tensor))] = tensor
            return plain

        arguments = {name: replace(value, noted, kind) for name, value in bound.items()}
        return replace(self.call(arguments, positional), lambda item: originals.get(id(item), item), torch.Tensor)


@functools.cache
def describe(op: compat.tensors.OpOverload) -> Operator:
    schema = compat.tensors.schema(op)
    name = op.overloadpacket.__name__
    written = {arg.name for arg in schema.arguments if arg.alias_info is not None and arg.alias_info.is_write}
    if op.namespace == "c10d" and name.endswith("_"):  # These schemas do not declare their writes.
        written.add(schema.arguments[0].name)
    aten = op.namespace == "aten"
    listwise = aten and (name.startswith("_foreach_") or name in _FUSED or name == UNSCALE)
    pointwise = aten and _is_pointwise(op, name, listwise)
    return Operator(
        op=op,
        name=name,
        arguments=tuple(arg.name for arg in schema.arguments),
        written=frozenset(written),
        view=not written and any(result.alias_info is not None for result in schema.returns),
        pointwise=pointwise,
        simple=pointwise and len(schema.returns) <= 1 and (not written or schema.arguments[0].name in written),
        listwise=listwise,
        geometry_only=aten and not written and (name in _GEOMETRY_ONLY or name.startswith("new_")),
        collective=op.namespace in ("c10d", "_c10d_functional"),
        norm=aten and not written and name in ("linalg_vector_norm", "_foreach_norm"),
        random=torch.Tag.nondeterministic_seeded in op.tags,
        is_layer=name.endswith("mm") or name in _LAYERS,
        hides_a_view=name.startswith(("unsafe_", "_unsafe_view")),
    )


def _is_pointwise(op: compat.tensors.OpOverload, name: str, listwise: bool) -> bool:
    if torch.Tag.nondeterministic_seeded in op.tags:  # On local shards, all ranks would draw the same numbers.
        return False
    if any(str(result.type) not in ("Tensor", "List[Tensor]") for result in compat.tensors.schema(op).returns):
        return False  # `equal` has the pointwise tag too.
    stem = name.removeprefix("_foreach_").removesuffix("_")
    if torch.Tag.pointwise in op.tags or stem in _UNTAGGED_POINTWISE or name in _FUSED or name == UNSCALE:
        return True
    # In-place and list forms often lack the tag that the plain form has. `max` is left out, because the same name is
    # also a reduction.
    plain = getattr(torch.ops.aten, stem, None) if (listwise or name.endswith("_")) and stem != "max" else None
    return plain is not None and any(torch.Tag.pointwise in getattr(plain, form).tags for form in plain.overloads())


def is_tensor_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], torch.Tensor)


def replace(value: Any, change: Callable[[Any], Any], kind: type) -> Any:
    """Return `value`, with `change` applied to each tensor of `kind` in it."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        return type(value)([replace(item, change, kind) for item in value])
    return value
