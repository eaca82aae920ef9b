"""This module implements the `param_dtype` option. While the model runs, its modules see parameters in that dtype.

The root's `forward` puts the narrowed parameters of `narrowed.py` into the modules, and takes them out when it ends.
They are put in again for the backward pass, where activation checkpointing may rerun any of the model's code.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.errors import ShardingError
from zcompile.runtime.state import ModelState
from zcompile.tensor.extension import inner_of
from zcompile.tensor.subclass import ShardedTensor
from zcompile.transforms import precision, wrap
from zcompile.transforms.narrowed import narrow

_ATTRIBUTE = "_narrowing"
_CASTABLE = (*precision.FLOATS, torch.float64)


class _Place(NamedTuple):
    table: dict[str, Any]  # It holds a module's parameters.
    name: str
    master: Tensor
    narrowed: Tensor


class Narrowing:
    """This class swaps narrowed parameters in and out of a model, and is stored as an attribute of the root.

    It keeps the narrowed parameters between calls, since making them takes time.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, int, bool], Tensor] = {}
        self._places: list[_Place] = []
        # This counts the running passes. Activation checkpointing nests passes, and other threads may evaluate.
        self._passes = 0
        self._lock = threading.RLock()
        self._root: weakref.ref[nn.Module] | None = None
        self._dtype = torch.float32
        # Each range holds the sequence numbers of the autograd nodes that one recent forward pass created.
        self.spans: deque[range] = deque(maxlen=4096)

    def __reduce__(self) -> Any:
        """Leave this out of a pickle, so that a pickled model is plain."""
        return tuple, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Narrowing:
        return Narrowing()

    def begin(self, root: nn.Module, dtype: torch.dtype, places: list[_Place] | None = None) -> list[_Place]:
        """Put the narrowed parameters into the modules, and return their places.

        For a backward pass, `places` is what this method returned for the forward pass.
        """
        with self._lock:
            if not self._passes:
                self._root = weakref.ref(root)
                self._dtype = dtype
                self._places = self._find_places(root, dtype) if places is None else places
                for table, name, master, narrowed in self._places:
                    if table.get(name) is master:
                        table[name] = narrowed
                self._note_model(1)
            self._passes += 1
            return self._places

    def end(self) -> None:
        with self._lock:
            self._passes -= 1
            if not self._passes:
                for table, name, master, narrowed in self._places:
                    if table.get(name) is narrowed:
                        table[name] = master
                self._note_model(-1)
                self._places = []

    def renew(self, master: Tensor) -> None:
        """Replace the narrowed parameter of `master`, which the model has frozen or unfrozen while it runs."""
        with self._lock:
            for number, (table, name, held, narrowed) in enumerate(self._places):
                if held is master and narrowed.requires_grad != master.requires_grad and table.get(name) is narrowed:
                    table[name] = narrow(master, self._dtype)
                    self._places[number] = _Place(table, name, master, table[name])

    def resume(self) -> None:
        """Narrow again until this backward pass ends, if the running node was made by the root's `forward`."""
        node = compat.autograd.running_node_number()
        root = self._root() if self._root else None
        if root is not None and any(node in span for span in reversed(self.spans)):
            self.begin(root, self._dtype)
            compat.autograd.when_backward_ends(self.end)

    def _note_model(self, change: int) -> None:
        if self._places:
            model = inner_of(self._places[0].master)._weight.model
            model.narrowed += change
            model.narrowing = weakref.ref(self)

    def _find_places(self, root: nn.Module, dtype: torch.dtype) -> list[_Place]:
        places = []
        used: dict[tuple[int, int, bool], Tensor] = {}
        hooked = []
        for table, name, master, weight in _narrowable(root, dtype):
            key = (weight.serial, weight.installs, master.requires_grad)
            if (narrowed := used.get(key)) is None:
                narrowed = self._known.get(key)
                narrowed = used[key] = narrow(master, dtype) if narrowed is None else narrowed
                if narrowed.requires_grad != master.requires_grad:  # A wrapper such as DTensor hid the change.
                    raise ShardingError(f"Under param_dtype, {weight.name} cannot be unfrozen inside forward.")
                if compat.tensors.has_user_hooks(master):
                    hooked.append(key)
            places.append(_Place(table, name, master, narrowed))
        # Do not cache the narrowed parameter of a master with hooks. A hook may refer to the model, and the garbage
        # collector cannot follow that cycle through autograd's nodes.
        for key in hooked:
            del used[key]
        self._known = used
        return places


def _narrowable(root: nn.Module, dtype: torch.dtype) -> list[tuple[dict[str, Any], str, Tensor, Any]]:
    """Return a tuple for each parameter to narrow: its module's parameter dict, its name, itself, and its weight."""
    found = []
    pending = [root]
    while pending:
        module = pending.pop()
        pending += compat.modules.children(module)
        table = compat.modules.own_parameters(module)
        for name, param in table.items():
            inner = param if type(param) is ShardedTensor else inner_of(param)
            if type(inner) is not ShardedTensor or inner._master is not None or not (weight := inner._weight):
                continue
            if inner.dtype is dtype or inner.dtype not in _CASTABLE:
                continue
            if not weight.exact or _is_partly_narrow(module):
                found.append((table, name, param, weight))
    return found


def _is_partly_narrow(module: nn.Module) -> bool:
    """Say whether `module` has a narrowed parameter, and runs one operator that needs all of them in the same dtype."""
    if not precision.needs_one_dtype(module):
        return False
    weights = [getattr(inner_of(param), "_weight", None) for param in compat.modules.own_parameters(module).values()]
    return any(weight and not weight.exact for weight in weights)


def prepare_layers(model: ModelState, root: nn.Module) -> None:
    """Let torch's layers work with a float32 input or float32 running statistics, which would raise under FSDP2.

    A layer that needs one dtype gets a hook that casts its input. A layer with running statistics keeps its parameters
    in their stored dtype.
    """
    if model.options.param_dtype is None:
        return
    for module in root.modules():
        if precision.needs_one_dtype(module) and not compat.modules.has_forward_pre_hook(module, cast_input):
            module.register_forward_pre_hook(cast_input)
        if getattr(module, "running_mean", None) is not None:
            for param in compat.modules.own_parameters(module).values():
                if weight := getattr(inner_of(param), "_weight", None):
                    weight.configure(exact=True)


def cast_input(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Give a layer its input in the dtype of its weight, as a forward pre-hook. Pickled models name this function."""
    weight = compat.modules.own_parameters(module).get("weight")
    if weight is None or not args or not isinstance(args[0], Tensor) or args[0].dtype == weight.dtype:
        return None
    if not (args[0].is_floating_point() and weight.dtype in precision.FLOATS) or hasattr(weight, "quant_state"):
        return None
    return (args[0].to(weight.dtype), *args[1:])


def install(root: nn.Module, dtype: torch.dtype | None) -> None:
    if dtype is not None:
        if not isinstance(vars(root).get(_ATTRIBUTE), Narrowing):
            vars(root)[_ATTRIBUTE] = Narrowing()
        wrap.wrap(root, "_forward_inside_param_dtype", functools.partial(_forward, dtype))


def _forward(dtype: torch.dtype, root: Any, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if compiler.is_compiling():
        return _traced_forward(dtype, root, inner, args, kwargs)
    args, kwargs, places, first_node = _begin(dtype, root, args, kwargs)
    try:
        output = inner(*args, **kwargs)
    finally:
        _end(root, first_node)
    _narrow_again_in_backward(dtype, root, places, output)
    return output


def _traced_forward(dtype: torch.dtype, root: Any, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Narrow the parameters while Dynamo traces the root's `forward` as one graph.

    That graph also contains any recomputation, so its backward pass need not narrow again. After a graph break, Python
    runs `_forward` instead.
    """
    args, kwargs = _cast_floats(dtype, (args, kwargs))
    wanted = _narrowable_numbers(id(root), dtype)
    params = [narrow(param, dtype) if number in wanted else param for number, param in enumerate(root.parameters())]
    with compat.modules.with_parameters(root, params):
        return inner(*args, **kwargs)


compat.dynamo.only_inlined(_forward.__code__)
compat.dynamo.only_inlined(_traced_forward.__code__)


@torch.compiler.assume_constant_result
def _narrowable_numbers(root_id: int, dtype: torch.dtype) -> tuple[int, ...]:
    """Return the indices in `root.parameters()` of the parameters to narrow.

    Dynamo may treat the result as a constant, because the graph's guards on dtypes and `ParamMeta` cover it.
    """
    root = compat.dynamo.traced_object(root_id)
    masters = {id(master) for _, _, master, _ in _narrowable(root, dtype)}
    return tuple(number for number, param in enumerate(root.parameters()) if id(param) in masters)


def _cast_floats(dtype: torch.dtype, inputs: Any) -> Any:
    """Cast the floating-point tensors among `inputs`. Containers are rebuilt only if a tensor in them has to change."""
    leaves, structure = compat.tensors.flatten(inputs)
    differs = [isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dtype != dtype for leaf in leaves]
    if not any(differs):
        return inputs
    return compat.tensors.unflatten(
        [leaf.to(dtype) if cast else leaf for leaf, cast in zip(leaves, differs)], structure
    )


@compiler.disable
def _begin(dtype: torch.dtype, root: Any, args: Any, kwargs: Any) -> tuple[Any, Any, list[_Place], int]:
    args, kwargs = _cast_floats(dtype, (args, kwargs))
    return args, kwargs, root._narrowing.begin(root, dtype), compat.autograd.next_node_number()


@compiler.disable
def _end(root: Any, first_node: int) -> None:
    root._narrowing.end()
    if span := range(first_node, compat.autograd.next_node_number()):
        root._narrowing.spans.append(span)


def narrow_for_recomputation(model: ModelState) -> None:
    """Narrow the model's parameters if a backward pass is recomputing a part of the model.

    The hooks on the model's outputs normally do this, but a backward pass may reach a checkpointed part before it
    reaches any output.
    """
    if model.narrowed or not model.narrowing or not compat.autograd.in_backward():
        return
    if narrowing := model.narrowing():
        narrowing.resume()


@compiler.disable
def _narrow_again_in_backward(dtype: torch.dtype, root: nn.Module, places: list[_Place], output: Any) -> None:
    leaves = compat.tensors.flatten(output)[0]
    leaves += compat.tensors.flatten([vars(leaf) for leaf in leaves if dataclasses.is_dataclass(leaf)])[0]
    results = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not isinstance(inner_of(leaf), ShardedTensor)]
    hook = functools.partial(_begin_backward, dtype, weakref.ref(root), places)
    for result in results:
        if result.grad_fn is not None:
            result.register_hook(hook)


@compiler.disable
def _begin_backward(dtype: torch.dtype, root_ref: weakref.ref[Any], places: list[_Place], _: Tensor) -> None:
    if (root := root_ref()) is not None:
        root._narrowing.begin(root, dtype, places)
        compat.autograd.when_backward_ends(root._narrowing.end)
