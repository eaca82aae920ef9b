"""This module stops a `Trainer` on all ranks at the same step, for its option `enable_jit_checkpoint`."""

from __future__ import annotations

import signal
from typing import Any

from transformers import TrainerCallback

from zcompile.stopping.signals import stop_requested


class StopTogether(TrainerCallback):
    """This callback ends training after a stop signal. The trainer then saves, once `is_stopping` is set.

    It replaces Trainer's own callback, under which each rank decides alone, by a timer, where to save.
    """

    def __init__(self) -> None:
        self.is_stopping = False
        self._is_requested = False
        self._is_cut_short = False

    def replace_stock_callback(self, trainer: Any) -> None:
        for stock in [each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]:
            signal.signal(signal.SIGTERM, stock.jit_manager._original_sigterm_handler or signal.SIG_DFL)
            trainer.remove_callback(stock)
        trainer.add_callback(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.is_stopping = False
        self._is_requested = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_requested = stop_requested()
        self._is_cut_short = self._is_requested and not control.should_training_stop and state.epoch % 1 != 0
        control.should_training_stop |= self._is_requested

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Trainer ends the epoch as it stops. An unbroken run would not evaluate here, so this run must not either."""
        self.is_stopping = self._is_requested
        if self.is_stopping and self._is_cut_short:
            control.should_evaluate = False
            control.should_log = False
