"""This module refuses a loss that is computed from one rank's slice, such as a router's loss kept in an attribute.

A gradient may reach the slices only through a collective that joins them. So the check walks the autograd graph from
the roots of the backward pass and stops at those collectives, which leaves few nodes to visit. None of those nodes may
have been created on slices. This finds an escaped tensor no matter how it left its block.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from zcompile import compat
from zcompile.errors import ShardingError

_MOST_SPANS = 256


class SlicedNodes:
    """This class records the autograd nodes that recent calls created on slices, by thread and sequence number."""

    def __init__(self) -> None:
        self._spans: dict[int, deque[range]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        first = compat.autograd.next_node_number()
        try:
            yield
        finally:
            if span := range(first, compat.autograd.next_node_number()):
                self._spans.setdefault(threading.get_ident(), deque(maxlen=_MOST_SPANS)).append(span)

    def refuse_other_gradients(self) -> None:
        """Raise if the running backward pass reaches a node that was created on a slice, other than through a join."""
        for thread, spans in list(self._spans.items()):
            if node := _first_within(compat.frames.backward_roots(thread), spans):
                raise ShardingError(
                    f"With sequence_parallel, the loss uses a tensor ({node.name()}) that was computed on one rank's "
                    "slice of the tokens, so its gradients would be wrong. A hook or an attribute has carried it out "
                    "of a block. Take such values from the model's output, with output_hidden_states=True or "
                    "output_router_logits=True, which have all tokens."
                )


def _first_within(roots: list[Any], spans: deque[range]) -> Any:
    pending = list(roots)
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or hasattr(node, "joined_slices"):
            continue
        seen.add(node)
        following = [edge for edge, _ in node.next_functions]
        # Autocast keeps a weight's cast, and may use it again outside the blocks.
        is_cast_weight = node.name() == "ToCopyBackward0" and hasattr(following[0], "variable")
        number = compat.autograd.node_number(node)
        if not is_cast_weight and any(number in span for span in spans):
            return node
        pending += following
    return None
