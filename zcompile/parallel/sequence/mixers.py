"""This module runs *mixers* on the whole sequence: layers that mix tokens, and are not attention that can be split.

Examples are gated delta rules, Mamba layers and short convolutions. Each rank joins the slices of a mixer's arguments,
runs the mixer's own code, and keeps its slice of the result. That is right whatever the mixer computes, and leaves the
rest of the block on slices.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.logs import announce
from zcompile.parallel.sequence import arguments, checks
from zcompile.parallel.sequence.attention import KEYWORD
from zcompile.parallel.sequence.slices import Slices
from zcompile.transforms import wrap

_ATTRIBUTE = "_sequence_mixers"


class Sliced(NamedTuple):
    """This describes one run of the blocks on slices."""

    slices: Slices
    batch: int
    tokens: int


class Mixers:
    """This class tells one backbone's mixers whether they are given slices. It is stored on each of them."""

    def __init__(self) -> None:
        self._running: dict[int, Sliced] = {}  # The key is a thread.
        # Each recent run is listed with the sequence numbers of the autograd nodes that it made.
        self._recent: deque[tuple[range, Sliced]] = deque(maxlen=4096)

    def __reduce__(self) -> Any:
        """Pickle nothing, because a pickled model does not split sequences."""
        return tuple, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Mixers:
        return Mixers()

    def add(self, module: nn.Module) -> None:
        announce("With sequence_parallel, each rank runs %s on the whole sequence.", type(module).__name__)
        vars(module)[_ATTRIBUTE] = self
        wrap.wrap(module, "_forward_on_whole_sequence", _forward)

    @contextlib.contextmanager
    def running(self, run: Sliced) -> Iterator[None]:
        first = compat.autograd.next_node_number()
        self._running[threading.get_ident()] = run
        try:
            yield
        finally:
            del self._running[threading.get_ident()]
            if nodes := range(first, compat.autograd.next_node_number()):
                self._recent.append((nodes, run))

    def current(self) -> Sliced | None:
        """Return the run that this call of a mixer is part of, or that it recomputes. Return None if it is not split.

        Blocks do not pass their keywords on to every layer, so a recomputation is known by the node that needs it.
        """
        if (run := self._running.get(threading.get_ident())) or not compat.autograd.in_backward():
            return run
        numbers = compat.autograd.running_node_numbers()
        return next((run for nodes, run in reversed(self._recent) if any(n in nodes for n in numbers)), None)


def is_mixer(module: nn.Module) -> bool:
    return isinstance(vars(module).get(_ATTRIBUTE), Mixers)


@compiler.disable
def _forward(module: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    kwargs.pop(KEYWORD, None)
    if (run := vars(module)[_ATTRIBUTE].current()) is None:
        return inner(*args, **kwargs)
    slices, batch, tokens = run
    name = type(module).__name__
    share = len(slices.places(tokens))
    if not any(_is_hidden(value, batch, share) for value in (*args, *kwargs.values())):
        checks.refuse("a layer", module, "mixes tokens, and does not take [batch, tokens, width]")

    def join(part: Tensor, dim: int) -> Tensor:
        return slices.join(part, tokens, f"an argument of {name}", dim)

    args, kwargs = arguments.by_token(
        join, batch, share, arguments.positional_names(type(module).forward), args, kwargs
    )
    output = inner(*args, **kwargs)
    return compat.tensors.map_tensors(lambda t: slices.slice(t) if _is_hidden(t, batch, tokens) else t, output)


def _is_hidden(value: Any, batch: int, tokens: int) -> bool:
    return isinstance(value, Tensor) and value.ndim == 3 and value.shape[:2] == (batch, tokens)
