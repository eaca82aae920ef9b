"""All that reads stack frames or searches the heap. docs/architecture.md gives the reason for each."""

from __future__ import annotations

import gc
import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal

import torch
import torch._dynamo
from torch import nn


def _find_frame(wanted: Callable[[FrameType], bool], thread: int | None = None) -> FrameType | None:
    """The innermost frame that is `wanted` on the stack of `thread`, by default this one."""
    frame = sys._getframe(1) if thread in (None, threading.get_ident()) else sys._current_frames().get(thread or 0)
    while frame is not None and not wanted(frame):
        frame = frame.f_back
    return frame


_DISABLED = torch.compiler.disable(lambda: None).__code__

# torch's own code that, given a null pointer, leaves a tensor's memory alone.
_WANTS_NO_POINTER = (
    "torch._dynamo.",
    "torch._subclasses.",
    "torch.autograd.graph",
    "torch.distributed.checkpoint._state_dict_stager",
    "torch.nn.modules.rnn",
)


def use_of_pointer() -> Literal["none", "safetensors", "triton", "kernel", "comparing"]:
    """What the code that is asking for a tensor's address, or its storage, will do with it."""
    frame = _find_frame(
        lambda f: f.f_code is not _DISABLED and not f.f_globals.get("__name__", "").startswith("zcompile.")
    )
    module, names = (frame.f_globals.get("__name__", ""), frame.f_code.co_names) if frame else ("", ())
    if module.startswith(_WANTS_NO_POINTER):
        return "none"
    # Triton binds a kernel's arguments in code that it has generated, and that belongs to no module.
    if _is_tritons(frame) or (frame and not module and _is_tritons(frame.f_back)):
        return "triton"
    if "ctypes" in names or "c_void_p" in names:
        return "safetensors" if module == "safetensors.torch" else "kernel"
    return "comparing"


def kernel_scope() -> dict[Any, Any] | None:
    """A dict that lives as long as the running custom Function, or else Triton launch, or else module call."""
    paths = (torch.autograd.function.__file__, torch.nn.modules.module.__file__)
    call = _find_frame(lambda f: f.f_code.co_filename in paths and f.f_code.co_name.startswith(("apply", "_call_impl")))
    launch, frame = call, inspect.currentframe()
    while frame is not None and frame is not call:  # The outermost of Triton's frames outlives the kernel's start.
        launch = frame if _is_tritons(frame) else launch
        frame = frame.f_back
    owner = call if call and call.f_code.co_filename == paths[0] else launch
    return owner.f_locals.setdefault("zcompile: whole weights", {}) if owner else None


def _is_tritons(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__", "").startswith("triton.")


def optimizer_step_frame() -> FrameType | None:
    """Inside a step hook: the frame that lives exactly as long as the step, also if the step raises."""
    path = torch.optim.Optimizer.__init__.__code__.co_filename
    return _find_frame(lambda frame: frame.f_code.co_filename == path and "wrapper" in frame.f_code.co_name)


def is_running(frame: FrameType, thread: int) -> bool:
    return _find_frame(lambda other: other is frame, thread) is not None


def first_place_outside(folders: tuple[str, ...]) -> tuple[str, int, str] | None:
    """The innermost file, line and function on this thread's stack that is in none of `folders`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(folders):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else None


def passes_through(frame: FrameType | None, folders: tuple[str, ...]) -> bool:
    """Whether `frame`, or any that called it, is of a file in `folders`."""
    while frame is not None and not frame.f_code.co_filename.startswith(folders):
        frame = frame.f_back
    return frame is not None


def is_kept_from_compiling(caller: FrameType | None) -> bool:
    """Whether the user has turned Dynamo off, everywhere or since `caller`. torch itself does so in a checkpoint."""

    def ends_the_search(frame: FrameType) -> bool:
        if frame.f_code is not _DISABLED:
            return frame is caller
        return not (getattr(frame.f_locals["fn"], "__module__", None) or "").startswith("torch.utils.")

    return torch._dynamo.eval_frame._stance.stance == "force_eager" or _find_frame(ends_the_search) is not caller


def caller_frame() -> FrameType:
    return sys._getframe(1)


def outermost_backward_node() -> Any:
    """The custom function whose backward this thread entered first. A reentrant checkpoint starts a pass inside one."""
    frame, found = caller_frame().f_back, None
    while frame is not None:
        code = frame.f_code
        if code.co_name == "backward" and code.co_argcount:
            context = frame.f_locals.get(code.co_varnames[0])
            found = context if isinstance(context, torch.autograd.function.BackwardCFunction) else found
        frame = frame.f_back
    return found


def backward_roots(thread: int) -> list[Any]:
    """The nodes at which the backward pass starts that `thread` is in. The engine does not tell its hooks."""
    frame = _find_frame(lambda frame: frame.f_code is torch.autograd.graph._engine_run_backward.__code__, thread)
    outputs = frame.f_locals["t_outputs"] if frame else ()
    return [output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs]


def live_modules() -> list[nn.Module]:
    """All in this process that are fully built, but for those that `gc.freeze` has hidden."""
    return [item for item in gc.get_objects() if issubclass(type(item), nn.Module) and "_modules" in vars(item)]


def is_frozen(value: object) -> bool:
    """Whether it was there at a call of `gc.freeze`. So may a module that holds it have been."""
    return gc.get_freeze_count() > 0 and not any(item is value for item in gc.get_objects())


def refuse_to_trace_grad() -> None:
    """Inside a `grad` getter: break the graph if Dynamo is about to bake what it read into one."""
    if _find_frame(lambda frame: frame.f_code.co_name in ("dynamic_getattr", "map_sources_and_install_guards")):
        torch._dynamo.exc.unimplemented(
            gb_type="zcompile: .grad of a sharded parameter",
            context="",
            explanation="Reading it waits for the other ranks, which cannot happen inside a graph.",
            hints=[],
        )


def compile_call(module: nn.Module, name: str) -> tuple[Any, dict[str, Any]] | None:
    """Inside a module registration hook: the backend and its arguments, if `torch.compile` is wrapping a module."""
    wrapper = torch._dynamo.eval_frame.OptimizedModule
    if name != "_orig_mod" or not isinstance(module, wrapper):
        return None
    frame = _find_frame(lambda frame: frame.f_code is wrapper.__init__.__code__)
    backend = frame and getattr(frame.f_locals["dynamo_ctx"], "callback", None)
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend  # type: ignore[union-attr]
    return getattr(backend, "compiler_fn", None), getattr(backend, "kwargs", {})


def compile_context(wrapper: nn.Module) -> Any:
    """Inside a module registration hook: Dynamo's object for the call of `torch.compile` that is making `wrapper`."""
    frame = _find_frame(lambda frame: frame.f_code is type(wrapper).__init__.__code__)
    assert frame is not None
    return frame.f_locals["dynamo_ctx"]
