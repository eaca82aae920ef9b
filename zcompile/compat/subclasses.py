"""This module makes a wrapper subclass work in the parts of torch that `__torch_dispatch__` does not reach.

These patches change nothing for any other class.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import higher_order_ops
from torch._higher_order_ops import triton_kernel_wrap, utils
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

# Higher-order operators that only mark part of a graph, as a checkpoint does, need no rule.
_HIGHER_ORDER = ("cond", "switch", "while_loop", "map_impl", "scan", "associative_scan", "flex_attention")
_TRITON = "triton_kernel_wrapper"


def add_higher_order_rule(cls: type[Tensor], rule: Callable[..., Any]) -> None:
    """Have control flow, FlexAttention and Triton launches call `rule(op, ...)` when an operand is of `cls`."""

    def on_fakes(op: Any, original: Callable[..., Any], mode: Any, *args: Any, **kwargs: Any) -> Any:
        """Apply the rule even if a fake operand comes first. Its mode would get the call and not pass it on."""
        return (
            rule(op, *args, **kwargs)
            if cls in map(type, tree_leaves((args, kwargs)))
            else original(mode, *args, **kwargs)
        )

    for name, op in torch._ops._higher_order_ops.items():
        if name.startswith((*_HIGHER_ORDER, _TRITON)):
            op.py_impl(cls)(functools.partial(rule, op))
            if original := op.python_key_table.get(FakeTensorMode):
                op.python_key_table[FakeTensorMode] = functools.partial(on_fakes, op, original)


@functools.cache
def wrap_torch_functions(cls: type[Tensor]) -> None:
    """Wrap the private functions of torch that fail on `cls`."""

    # `parametrize` sets a wrapper's value with `swap_tensors`, which fails on any tensor that Dynamo has seen.
    def assign(original: Callable[..., Any], dest: Tensor, src: Tensor) -> None:
        if dest is src:
            return
        if isinstance(dest, cls):
            dest.data = src
        else:
            original(dest, src)

    # Dynamo looks for aliases among operands with `get_tensor_storages` and `_collect_fake_inputs`, which both refuse
    # wrappers.
    def storages_of(original: Callable[..., Any], tensor: Any) -> Any:
        inner = tensor.__tensor_flatten__()[0] if cls in type(tensor).__mro__ else None
        return original(getattr(tensor, inner[0]) if inner else tensor)

    def examples_of(original: Callable[..., Any], nodes: Any) -> Any:
        values = [getattr(node, "meta", {}).get("example_value") for node in nodes]
        return [value if type(value) is cls else original([node])[0] for node, value in zip(nodes, values)]

    _wrap(parametrize, "_maybe_set", assign)
    _wrap(higher_order_ops, "get_tensor_storages", storages_of)
    if torch.__version__ < "2.13":
        _wrap(utils, "_collect_fake_inputs", examples_of)


def triton_launch_of(op: Any) -> Callable[..., Any] | None:
    """Return the function that launches the kernel, if `op` is the operator that stands for a Triton launch."""
    is_launch = op is triton_kernel_wrap.triton_kernel_wrapper_mutation
    return triton_kernel_wrap.triton_kernel_wrapper_mutation_dense if is_launch else None


def written_by_triton(graph_module: torch.fx.GraphModule) -> list[Any]:
    """Return the traced values that a Dynamo graph's Triton launches may write to, as torch's analysis finds them."""
    graphs = [module.graph for module in graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    launch = triton_kernel_wrap.triton_kernel_wrapper_mutation
    written = []
    for node in (node for graph in graphs for node in graph.find_nodes(op="call_function", target=launch)):
        given: Any = node.kwargs
        values: Any = torch.fx.node.map_arg(given["kwargs"], lambda operand: operand.meta["example_value"])
        kernel = (given["kernel_idx"], given["constant_args_idx"])
        names = triton_kernel_wrap.get_mutated_tensors(*kernel, dict(values), given["tma_descriptor_metadata"])
        written += [values[name] for name in names]
    return written


def _wrap(module: ModuleType, name: str, around: Callable[..., Any]) -> None:
    """Replace a module's function with `around`, which gets the original function as its first argument.

    Do nothing if this version of torch lacks the function.
    """
    if original := getattr(module, name, None):
        setattr(module, name, functools.partial(around, original))
