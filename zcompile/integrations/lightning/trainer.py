"""The strategy for Lightning's Trainer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.optim import Optimizer

from zcompile import compat
from zcompile.checkpoint.loading import load
from zcompile.errors import CheckpointError
from zcompile.integrations.lightning.shared import Sharder, empty, local_path, save
from zcompile.sharding.contexts import no_sync
from zcompile.sharding.module_state import model_of
from zcompile.sharding.shard import shard


class _Steps(nn.Module):
    """A step need not call the module's `forward`. So a step is what is compiled, and what syncs the buffers."""

    def __init__(self, module: LightningModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.module, name)(*args, **kwargs)


class ZCompileStrategy(DDPStrategy):
    """Shards and compiles the module: `Trainer(strategy=ZCompileStrategy())`. All ranks make one.

    Args:
        **options: Those of `zcompile.shard`; with `compiler=None`, nothing is compiled. Also Lightning's `accelerator`,
            `parallel_devices`, `cluster_environment` and `process_group_backend`.

    Raises:
        ValueError: An option is unknown or invalid, or is one that Lightning decides.
    """

    strategy_name = "zcompile"

    def __init__(self, **options: Any) -> None:
        self._sharder = Sharder(options)
        super().__init__(**self._sharder.lightnings)
        self._steps: tuple[LightningModule, nn.Module] | None = None
        self._lent: dict[str, Any] = {}  # the state dict that the hooks of a save or a load were given
        self._fresh: list[dict[str, Any]] = []  # the optimizers' states before a folder was loaded

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Not on the GPU, where a whole model need not fit."""
        with empty(empty_init), self.precision_plugin.tensor_init_context():
            yield

    def model_sharded_context(self) -> contextlib.AbstractContextManager[None]:
        """Around `configure_model`."""
        return self._sharder.building(self.root_device)

    def setup(self, trainer: Trainer) -> None:
        module, fitting = self.lightning_module, trainer.state.fn == TrainerFn.FITTING
        self.accelerator.setup(trainer)
        if self._layer_sync and not model_of(module):
            self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)
        self._sharder.shard(module, self.root_device, self.precision_plugin.precision)
        module.to(self.root_device)  # it tells the module and its metrics where they are
        if self._steps is None or self._steps[0] is not module:
            self._steps = (module, self._sharder.compiled(shard(_Steps(module))))
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def teardown(self) -> None:
        """Lightning's own would move the model to the CPU."""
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

    # Checkpoints

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._lent = self.lightning_module.state_dict()
        return dict(self._lent)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Each rank saves its own share of it."""
        return {}

    def _changed(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What hooks have put into the state dict, as one that averages weights does."""
        lent, self._lent = self._lent, {}
        return {key: value for key, value in state.items() if key not in lent or value is not lent[key]}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        path, whole = local_path(self.broadcast(filepath)), "optimizer_states" in checkpoint
        extra = checkpoint | {"state_dict": self._changed(checkpoint["state_dict"])}
        extra |= {"optimizer_states": []} if whole else {}
        save(path, self.lightning_module, self.optimizers if whole else [], extra, storage_options)

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """A single file, as other strategies write it, is read whole by each rank."""
        module, path = self.lightning_module, Path(self.broadcast(checkpoint_path))
        self._lent, self._fresh = {}, []
        if not path.is_dir():
            return super().load_checkpoint(checkpoint_path, *args, **kwargs)
        optimizers = list(self.optimizers) if module.trainer.state.fn == TrainerFn.FITTING else []
        self._fresh = [optimizer.state_dict() for optimizer in optimizers]
        extra = load(path, module, optimizers or None, module.strict_loading)
        if not isinstance(extra, dict) or "pytorch-lightning_version" not in extra:
            raise CheckpointError(f"{path} has no state of a Trainer. Load it with zcompile.load_checkpoint.")
        extra |= {"optimizer_states": [optimizer.state_dict() for optimizer in optimizers]} if optimizers else {}
        return extra | {"state_dict": self.lightning_module_state_dict() | extra["state_dict"]}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if removed := [key for key in self._lent if key not in checkpoint["state_dict"]]:
            raise CheckpointError(
                f"on_load_checkpoint removed {removed[0]}, but a sharded checkpoint is loaded before that hook runs. "
                "Have the hook put the value that you want under that key."
            )
        if self._changed(checkpoint["state_dict"]):
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """After a folder, only what hooks have changed. An optimizer whose state they removed starts afresh."""
        fresh, self._fresh = self._fresh, []
        if not fresh:
            return super().load_optimizer_state_dict(checkpoint)
        states = checkpoint["optimizer_states"]
        for optimizer, state in zip(self.optimizers, [*states, *fresh[len(states) :]]):
            if not _is_same(state, optimizer.state_dict()):
                optimizer.load_state_dict(state)


def _is_same(first: Any, second: Any) -> bool:
    """Tensors must be the same objects."""
    (ours, shape), (theirs, other_shape) = compat.flatten(first), compat.flatten(second)
    return shape == other_shape and all(
        a is b or (type(a) is type(b) and not isinstance(a, torch.Tensor) and a == b) for a, b in zip(ours, theirs)
    )
