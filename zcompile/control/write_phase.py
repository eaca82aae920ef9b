"""This module tracks write phases: the periods, entered by all ranks together, in which shards may change.

A phase follows a barrier, so no rank can still ask for the values from before it. Each phase has a number, its
*version*. A peer fetch names the version that it needs, and the owner answers once it has finished that phase.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

from zcompile import compat
from zcompile.control.shard_server import ShardServer
from zcompile.interrupts import uninterrupted


@dataclass
class WritePhase:
    frame: FrameType | None  # The phase of an optimizer's step lasts for as long as this frame runs.

    @property
    def abandoned(self) -> bool:
        """Say whether the optimizer's step that opened this phase has raised."""
        return self.frame is not None and not compat.frames.is_running(self.frame)


class WritePhases:
    """This class tracks the training thread, the open write phase, and the version."""

    def __init__(self, server: ShardServer) -> None:
        self._server = server
        self.version = 0
        self.on_begin: list[Callable[[], None]] = []
        self.on_end: list[Callable[[], None]] = []  # These run before peers may read the new values.
        self._open: WritePhase | None = None
        self._thread = threading.get_ident()
        # This has the attribute `trains` in each thread that has run a model with gradients enabled while it was not
        # the training thread.
        self.runs_models = threading.local()

    @property
    def off_training_thread(self) -> bool:
        """Say whether the calling thread is not the training thread, and so has no place in the order of collectives.

        Autograd's own threads count as the training thread.
        """
        return threading.get_ident() != self._thread and not compat.autograd.in_backward()

    @property
    def is_non_training_thread(self) -> bool:
        """Say whether the calling thread only observes training, as a logger's thread does.

        Such a thread is `off_training_thread`, and has never run a model with gradients enabled.
        """
        return self.off_training_thread and not hasattr(self.runs_models, "trains")

    def claim_thread(self) -> None:
        """Make the calling thread the training thread. Any thread that enters a barrier takes over that role."""
        if self.off_training_thread:
            self._thread = threading.get_ident()

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def current(self) -> WritePhase | None:
        """Return the phase that this thread is in, if any."""
        if self._open is None or self.off_training_thread:
            return None
        if self._open.abandoned:
            self.end()
        return self._open

    def begin(self, frame: FrameType | None = None) -> None:
        """Open a write phase. Call this straight after a barrier."""
        for callback in self.on_begin:
            callback()
        self.version += 1
        self._open = WritePhase(frame)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Run the block in a write phase, unless this thread is in one already."""
        if self.current:
            yield
            return
        self.begin()
        try:
            yield
        finally:
            self.end()

    @uninterrupted
    def end(self) -> None:
        self._open = None
        for callback in self.on_end:
            callback()
        self._server.publish(self.version)

    def on_heartbeat(self) -> None:
        """Publish the version of a step that has raised, so that peers do not wait for its end."""
        version = self.version
        phase = self._open
        if phase and phase.abandoned and phase is self._open:
            self._server.publish(version)
