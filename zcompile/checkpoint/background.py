"""This module runs a save in a thread beside training, and makes sure that its failure is not missed."""

from __future__ import annotations

import functools
import multiprocessing.util
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from pathlib import Path

from zcompile import compat, exiting
from zcompile.checkpoint.group import CheckpointGroup
from zcompile.control import exit_status
from zcompile.control.ballots import Votes
from zcompile.errors import CheckpointError
from zcompile.logs import log
from zcompile.runtime.context import Runtime

_THREAD = "zcompile-save"


class Saving(futures.Future[Path | str]):
    """A `Saving` is the future of a background save. It records in `seen` whether anyone has read its outcome."""

    seen = False

    def result(self, timeout: float | None = None) -> Path | str:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


_running: weakref.WeakKeyDictionary[Runtime, Saving] = weakref.WeakKeyDictionary()


def join(runtime: Runtime | None, what: str) -> CheckpointGroup:
    """Wait for any background save, and then form a checkpoint group with the other ranks.

    If that save failed and no rank has seen its error, raise the error now.
    """
    last = _running.pop(runtime, None) if runtime else None
    if last is not None:
        futures.wait([last])
    group = CheckpointGroup(runtime, what, Votes.of(any={"error seen": last is None or last.seen}))
    if last is not None and (error := last.exception()) and not group.votes.any("error seen"):
        raise CheckpointError(f"The last save, in the background, did not finish. {error}") from error
    return group


def start(runtime: Runtime, write: Callable[[], Path | str]) -> Saving:
    saving = _running[runtime] = Saving()
    saving.set_running_or_notify_cancel()

    # A process that multiprocessing has forked skips `atexit` handlers, and runs only multiprocessing's finalizers.
    in_child = multiprocessing.util.Finalize(None, _end_child_if_unseen, [saving], exitpriority=-1)

    def run() -> None:
        try:
            saving.set_result(write())
            in_child.cancel()
        except Exception as error:
            log.error("A checkpoint was not saved. %s", error)
            saving.set_exception(error)
            exiting.at_exit(exiting.Stage.CHECK_SAVES, functools.partial(_fail_if_unseen, saving))

    compat.processes.before_pools_close(_wait_for_saves)
    threading.Thread(target=run, name=_THREAD).start()
    return saving


def _wait_for_saves() -> None:
    """Wait for the saves as the script ends, since they and the stores' libraries need thread pools."""
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join()


def _fail_if_unseen(saving: Saving) -> None:
    """Fail the process if nobody saw that the save failed.

    A job scheduler would take exit status 0 to mean that the checkpoint was saved.
    """
    if not saving.seen:
        exit_status.fail(f"The last save, in the background, did not finish. {saving.exception()}")


def _end_child_if_unseen(saving: Saving) -> None:
    if multiprocessing.parent_process() and not saving.seen and (error := saving.exception()):
        exit_status.fail_now(f"The last save, in the background, did not finish. {error}")
