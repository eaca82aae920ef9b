"""This module finishes a `Trainer`'s checkpoint in the background.

Trainer's own code runs as usual and writes its small files, but its slow or final actions are only noted: writing the
unsharded weights, writing the state file, deleting older checkpoints and pushing to the Hub. The ranks then write
their shards in the background. Once those are committed, the first rank makes the unsharded weights from them, and
only then writes the state file and deletes anything.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch import nn

from zcompile import files
from zcompile.checkpoint import names
from zcompile.checkpoint.index import open_unchecked
from zcompile.checkpoint.saving import save
from zcompile.integrations.hf import checkpoint_folders
from zcompile.integrations.hf.saving import SUBFOLDER, FromShards
from zcompile.stores import places


class BackgroundSave:
    """This is one checkpoint, from its start on the training thread until `wait` has returned."""

    def __init__(self, folder: Path, model: nn.Module) -> None:
        """`model` is the part of the model that goes into the sharded checkpoint."""
        self._folder = folder
        self._model = model
        self.weights = FromShards(names.stored_state(model))
        self._write_state: list[Callable[[], None]] = []
        self._rotate: list[Callable[[], None]] = []
        self._push: list[Callable[[], None]] = []
        self._future: Future[Any] | None = None

    @contextlib.contextmanager
    def postponing(self, trainer: Any) -> Iterator[None]:
        """Note the final actions of the Trainer's save that runs inside the block, instead of taking them."""

        def note_state(path: str) -> None:
            frozen = copy.copy(trainer.state)
            del frozen.save_to_json
            self._write_state.append(functools.partial(_write_state, copy.deepcopy(frozen), path))

        push = trainer._push_from_checkpoint

        def note_push(*args: Any, **kwargs: Any) -> None:
            self._push.append(functools.partial(push, *args, **kwargs))

        with contextlib.ExitStack() as stack:
            stack.enter_context(checkpoint_folders.postponing_rotation(self._rotate))
            for owner, name, stand_in in (
                (trainer.state, "save_to_json", note_state),
                (trainer, "_push_from_checkpoint", note_push),
            ):
                vars(owner)[name] = stand_in
                stack.callback(vars(owner).pop, name)
            yield

    def start(self, optimizer: Any) -> None:
        """Copy the state to the host, and start the thread. Without an `optimizer`, the shards are only a means."""
        finish = functools.partial(self._finish, keeps_shards=optimizer is not None)
        future = save(self._folder / SUBFOLDER, self._model, optimizer, None, keep=1, background=True, then=finish)
        assert isinstance(future, Future)
        self._future = future

    def _finish(self, checkpoint: places.Place, keeps_shards: bool) -> None:
        shards = open_unchecked(checkpoint)
        self.weights.write_files(lambda key: shards.read(f"model.{key}"))
        if not keeps_shards:
            places.remove_tree(self._folder / SUBFOLDER)
        for action in self._write_state:
            action()
        places.sync(self._folder)
        checkpoint_folders.mark_complete(self._folder)
        for action in self._rotate:
            action()

    def push_if_done(self) -> None:
        """Push to the Hub from the training thread, since that calls callbacks and uses the tokenizer."""
        while self._push and self._future and self._future.done() and not self._future.exception():
            self._push.pop()()

    def wait(self) -> None:
        """Wait for the save, and raise its error, if any. All ranks get the same error."""
        if self._future:
            self._future.result()
        self.push_if_done()


def _write_state(state: Any, path: str) -> None:
    with files.replacing(path) as unfinished:
        state.save_to_json(str(unfinished))
