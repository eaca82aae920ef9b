"""This module holds the strategy for Lightning's Trainer."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.optim import Optimizer

from zcompile.checkpoint.loading import read_state_dicts
from zcompile.checkpoint.optimizers import in_own_order
from zcompile.checkpoint.optimizers import load_state_dict as load_optimizer_state
from zcompile.checkpoint.state_dicts import StateDicts
from zcompile.errors import CheckpointError
from zcompile.integrations.lightning.shared import Sharder, empty, save
from zcompile.integrations.lightning.stopping import PassesOverKilledSaves, StopTogether
from zcompile.sharding.contexts import no_sync
from zcompile.sharding.module_state import model_of
from zcompile.sharding.shard import shard
from zcompile.stores.places import locate


class _Steps(nn.Module):
    """This module's `forward` runs one of Lightning's steps, which need not call the user's `forward`.

    The strategy compiles this module, and not the user's module.
    """

    def __init__(self, module: LightningModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.module, name)(*args, **kwargs)


class ZCompileStrategy(DDPStrategy):
    """This strategy shards and compiles the module: `Trainer(strategy=ZCompileStrategy())`.

    All ranks construct this strategy.

    Args:
        **options: The options of `zcompile.shard`, and Lightning's `accelerator`, `parallel_devices`,
            `cluster_environment` and `process_group_backend`. With `compiler=None`, nothing is compiled.

    Raises:
        ValueError: An option is unknown or invalid, or is one that Lightning decides.
    """

    strategy_name = "zcompile"

    def __init__(self, **options: Any) -> None:
        self._sharder = Sharder(options)
        super().__init__(**self._sharder.lightnings)
        self._steps: tuple[LightningModule, nn.Module] | None = None
        self._lent: StateDicts | None = None  # During a save, this records the tensors that the hooks were given.
        self._saved_names: list[list[str]] = []
        # When a fit resumes, `load_checkpoint` sets this callback, and `load_optimizer_state_dict` calls and clears it.
        self._resume: Callable[[], None] | None = None

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Build tensors without placing them on the GPU, because the unsharded model may not fit there."""
        with empty(empty_init), self.precision_plugin.tensor_init_context():
            yield

    def model_sharded_context(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which Lightning calls `configure_model`."""
        return self._sharder.building(self.root_device)

    def _shard(self) -> None:
        module = self.lightning_module
        if self._layer_sync and not model_of(module):
            self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)
        self._sharder.shard(module, self.root_device, self.precision_plugin.precision)
        module.to(self.root_device)  # This tells the module and its metrics where they are.

    def setup_environment(self) -> None:
        super().setup_environment()
        self.lightning_module.trainer._checkpoint_connector.__class__ = PassesOverKilledSaves

    def setup(self, trainer: Trainer) -> None:
        module = self.lightning_module
        fitting = trainer.state.fn == TrainerFn.FITTING
        self.accelerator.setup(trainer)
        StopTogether.install(trainer)
        self._shard()
        if self._steps is None or self._steps[0] is not module:
            self._steps = (module, self._sharder.compiled(shard(_Steps(module))))
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def on_exception(self, exception: BaseException) -> None:
        connector = self.lightning_module.trainer._signal_connector
        if isinstance(exception, SIGTERMException) and isinstance(connector, StopTogether):
            connector.save_and_requeue()
        super().on_exception(exception)

    def teardown(self) -> None:
        """Tear down as Lightning does, but without moving the model to the CPU."""
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()

    # Steps

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("training_step", self.precision_plugin.train_step_context(), args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("validation_step", self.precision_plugin.val_step_context(), args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("test_step", self.precision_plugin.test_step_context(), args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("predict_step", self.precision_plugin.predict_step_context(), args, kwargs)

    def _step(self, name: str, precision: contextlib.AbstractContextManager[Any], args: Any, kwargs: Any) -> Any:
        assert self._steps is not None
        with precision:
            return self._steps[1](name, *args, **kwargs)

    def block_backward_sync(self) -> contextlib.AbstractContextManager[None]:
        return no_sync(self.lightning_module)

    # Checkpoints. Lightning's hooks get complete state dicts in DDP's order, but the tensors in them are sharded.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._lent = StateDicts(self.lightning_module)
        return self._lent.lend(self.lightning_module.state_dict(), self.lightning_module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return the state dict on every rank, since each saves its own shards of it."""
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        path = locate(self.broadcast(filepath))
        edited = self._lent or StateDicts(self.lightning_module)
        self._lent = None
        edited.model_state = checkpoint.get("state_dict", {})
        edited.optimizer_states = list(zip(self.optimizers, checkpoint.get("optimizer_states", ())))
        emptied: dict[str, Any] = {"state_dict": {}, "optimizer_states": []}
        extra = {key: emptied.get(key, value) for key, value in checkpoint.items()}
        optimizers = [optimizer for optimizer, _ in edited.optimizer_states]
        save(path, self.lightning_module, optimizers, extra, storage_options, edited)

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Load a sharded checkpoint.

        If the path is a single file, as other strategies write, each rank reads all of it.
        """
        path = locate(self.broadcast(checkpoint_path))
        self._resume = None
        self._shard()
        if not path.is_dir():
            return super().load_checkpoint(checkpoint_path, *args, **kwargs)
        fitting = self.lightning_module.trainer.state.fn == TrainerFn.FITTING
        loaded = read_state_dicts(path, self.lightning_module, with_optimizers=fitting)
        checkpoint = loaded.extra
        if not isinstance(checkpoint, dict) or "pytorch-lightning_version" not in checkpoint:
            raise CheckpointError(f"{path} has no state of a Trainer. Load it with zcompile.load_checkpoint.")
        # In a checkpoint of version 0.2, "state_dict" holds the weights that hooks had changed.
        loaded.state_dict.update(checkpoint.get("state_dict", {}))
        checkpoint["state_dict"] = loaded.state_dict
        if "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = loaded.optimizer_states
        self._resume = loaded.resume if fitting else None
        self._saved_names = loaded.optimizer_names
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._resume is None:
            return super().load_optimizer_state_dict(checkpoint)
        saved_names = itertools.chain(self._saved_names, itertools.repeat([]))
        for optimizer, state_dict, names in zip(self.optimizers, checkpoint["optimizer_states"], saved_names):
            load_optimizer_state(optimizer, in_own_order(state_dict, names, self.lightning_module, optimizer))
        self._resume()
        self._resume = None
