"""This file holds all code that reads stack frames or searches the heap. docs/architecture.md gives each reason."""

from __future__ import annotations

import gc
import itertools
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal

import torch
import torch._dynamo
from torch import nn

PointerUse = Literal["none", "safetensors", "triton", "kernel", "comparing"]

_DISABLED = torch.compiler.disable(lambda: None).__code__
# Each key is a prefix of a function's qualified name. A caller that is not listed counts as "comparing", and gets an
# `Address` (see `tensor/address.py`) instead of a plain int.
_POINTER_USES: dict[str, PointerUse] = {
    # Given a null pointer, these parts of torch leave a tensor's memory alone.
    "torch._dynamo.": "none",
    "torch._subclasses.": "none",
    "torch.autograd.graph": "none",
    "torch.distributed.checkpoint._state_dict_stager": "none",
    "torch.nn.modules.rnn": "none",
    "safetensors.torch._to_ndarray": "safetensors",
    "safetensors.torch._tobytes": "safetensors",
    "bitsandbytes.functional.get_ptr": "kernel",
    "triton.": "triton",
}


def _stack(thread: int | None = None) -> Iterator[FrameType]:
    """Yield the frames of `thread`, by default this one, from the innermost outside this file to the outermost."""
    frame = sys._getframe() if thread in (None, threading.get_ident()) else sys._current_frames().get(thread or 0)
    while frame is not None:
        if frame.f_code.co_filename != __file__:
            yield frame
        frame = frame.f_back


def _module_of(frame: FrameType | None) -> str:
    return frame.f_globals.get("__name__", "") if frame else ""


def use_of_pointer() -> PointerUse:
    """Return what the calling library does with the tensor address or storage that it is asking for."""
    for frame in _stack():
        if frame.f_code is not _DISABLED and not _module_of(frame).startswith("zcompile."):
            # Triton binds a kernel's arguments in code that it has generated, and that belongs to no module.
            name = f"{_module_of(frame) or _module_of(frame.f_back)}.{frame.f_code.co_name}"
            return next((use for start, use in _POINTER_USES.items() if name.startswith(start)), "comparing")
    return "comparing"


def kernel_scope() -> dict[Any, Any] | None:
    """Return a dict that lives as long as the call that is launching a kernel, or None if there is no such call.

    That call is the running custom autograd Function, or else the Triton launch, or else the module call.
    """
    owner = None
    for frame in _stack():
        path = frame.f_code.co_filename
        is_call = frame.f_code.co_name.startswith(("apply", "_call_impl"))
        if is_call and path in (torch.autograd.function.__file__, torch.nn.modules.module.__file__):
            owner = frame if path == torch.autograd.function.__file__ else owner or frame
            break
        if _module_of(frame).startswith("triton."):  # The outermost of Triton's frames outlives the kernel's start.
            owner = frame
    return owner.f_locals.setdefault("zcompile: unsharded weights", {}) if owner else None


def optimizer_step_frame() -> FrameType | None:
    """Return the frame that lives exactly as long as the optimizer's step, even if the step raises.

    Call this from a step hook.
    """
    path = torch.optim.Optimizer.__init__.__code__.co_filename
    return next((f for f in _stack() if f.f_code.co_filename == path and "wrapper" in f.f_code.co_name), None)


def is_running(frame: FrameType) -> bool:
    """Say whether `frame` is on any thread's stack, and clear the frame if it is not.

    Python refuses to clear a running frame, so no stack has to be walked.
    """
    try:
        frame.clear()
    except RuntimeError:
        return True
    return False


def first_place_outside(folders: tuple[str, ...]) -> tuple[str, int] | None:
    """Return the innermost file and line on this thread's stack that is in none of `folders`."""
    outside = itertools.dropwhile(lambda frame: frame.f_code.co_filename.startswith(folders), _stack())
    return next(((frame.f_code.co_filename, frame.f_lineno) for frame in outside), None)


def outermost_backward_node() -> Any:
    """Return the node of the outermost custom Function whose backward this thread is running, or None.

    A reentrant checkpoint is such a Function.
    """
    calls = [frame for frame in _stack() if frame.f_code.co_name == "backward" and frame.f_code.co_argcount]
    contexts = [frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in reversed(calls)]
    return next((ctx for ctx in contexts if isinstance(ctx, torch.autograd.function.BackwardCFunction)), None)


def backward_roots(thread: int) -> list[Any]:
    """Return the nodes at which the backward pass of `thread` starts. The engine does not pass them to hooks."""
    starts = (frame for frame in _stack(thread) if frame.f_code is torch.autograd.graph._engine_run_backward.__code__)
    outputs = next((frame.f_locals["t_outputs"] for frame in starts), ())
    return [output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs]


def live_modules() -> list[nn.Module]:
    """Return all the modules in this process that `Module.__init__` has set up, unless `gc.freeze` has hidden them."""
    return [item for item in gc.get_objects() if issubclass(type(item), nn.Module) and "_modules" in vars(item)]


def refuse_to_trace_grad() -> None:
    """Break the graph if Dynamo is about to bake the value of a `.grad` into it. Call this from the `grad` getter."""
    if any(frame.f_code.co_name in ("dynamic_getattr", "map_sources_and_install_guards") for frame in _stack()):
        torch._dynamo.exc.unimplemented(
            gb_type="zcompile: .grad of a sharded parameter",
            context="",
            explanation="Reading it waits for the other ranks, which cannot happen inside a graph.",
            hints=[],
        )
