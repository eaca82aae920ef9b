"""This module stops a Lightning fit on all ranks at the same step, after SIGTERM or Slurm's signal to requeue.

Lightning's own handlers start a collective, and even save, wherever the signal finds a rank. Its loop also broadcasts
the first rank's flag before each batch, which makes the host wait for the GPU.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
from typing import Any

from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import TrainerFn

from zcompile.checkpoint import folder as folders
from zcompile.logs import log
from zcompile.stopping import signals
from zcompile.stores.places import Place, locate

_NUMBERED = re.compile(r"(.*\bhpc_ckpt_)(\d+)\.ckpt")


class StopTogether(_SignalConnector):
    """This takes the place of a Trainer's connector for signals. Lightning's loops read `received_sigterm`."""

    _listening: contextlib.ExitStack | None = None

    @classmethod
    def install(cls, trainer: Trainer) -> None:
        trainer._signal_connector = cls(trainer)
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _do_nothing

    @property
    def received_sigterm(self) -> bool:
        """Say whether to stop. Ranks may have different numbers of validation batches, so none stops among those."""
        return self._listening is not None and bool(signals.agreed) and not self.trainer.evaluating

    @received_sigterm.setter
    def received_sigterm(self, value: bool) -> None:
        """Ignore Lightning's own flag, since only all ranks together can decide."""

    @property
    def _requeue_signal(self) -> int | None:
        environment: Any = self.trainer.strategy.cluster_environment
        is_requeued = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
        return environment.requeue_signal if is_requeued else None

    def register_signal_handlers(self) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING:
            # As Lightning does, leave the second signal to a script that has a use of its own for it.
            other = self._requeue_signal or signal.SIGUSR1
            numbers = [signal.SIGTERM, *([] if self._has_already_handler(other) else [other])]
            self._listening = contextlib.ExitStack()
            self._listening.enter_context(signals.listening(numbers))

    def save_and_requeue(self) -> None:
        """Save where Lightning looks for `ckpt_path="hpc"`, and requeue the job if Slurm's signal asked for that."""
        loop = self.trainer.fit_loop
        # With `max_steps`, Lightning would resume a finished epoch's count of batches in the next epoch.
        if loop.epoch_progress.current.completed == loop.epoch_progress.current.started:
            loop.epoch_loop.batch_progress.reset_on_run()
        if self._requeue_signal in signals.agreed:
            self._slurm_sigusr_handler_fn(self._requeue_signal, None)
        else:
            self.trainer.save_checkpoint(
                self.trainer._checkpoint_connector.hpc_save_path(self.trainer.default_root_dir)
            )

    def teardown(self) -> None:
        if self._listening:
            self._listening.close()
            self._listening = None


class PassesOverKilledSaves(_CheckpointConnector):
    """Lightning resumes from the highest `hpc_ckpt_N.ckpt`, but where folders cannot be renamed, a killed save has such
    a name too. This connector then takes the newest one that was committed, or starts afresh if there is none.
    """

    def resume_start(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        while checkpoint_path and (found := _NUMBERED.fullmatch(os.fspath(checkpoint_path))):
            place = locate(checkpoint_path)
            if not self.trainer.strategy.broadcast(self.trainer.is_global_zero and _is_killed_save(place)):
                break
            log.warning("%s was never finished, so it is passed over.", place)
            earlier = (f"{found[1]}{number}.ckpt" for number in reversed(range(int(found[2]))))
            checkpoint_path = self.trainer.strategy.broadcast(next((p for p in earlier if locate(p).exists()), None))
        super().resume_start(checkpoint_path, *args, **kwargs)


def _is_killed_save(place: Place) -> bool:
    return place.is_dir() and not any(
        (checkpoint / folders.MANIFEST).exists() for checkpoint in folders.candidates(place)
    )


def _do_nothing() -> None:
    """Stand in for Lightning's broadcast."""
