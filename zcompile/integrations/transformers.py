"""This module makes Hugging Face's `Trainer`, and trainers built on it, train a sharded model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from zcompile import compat
from zcompile.checkpoint import names
from zcompile.checkpoint.group import CheckpointGroup, runtime_of_model
from zcompile.checkpoint.library_keys import has_adapters
from zcompile.checkpoint.loading import load_checkpoint
from zcompile.checkpoint.saving import save
from zcompile.checkpoint.streaming import stream_weights
from zcompile.integrations.accelerate import Accelerator, unwrapped
from zcompile.integrations.hf import checkpoint_folders, patches, saving, trainer_settings
from zcompile.integrations.hf.arguments import ConfigRecipe, recipe_for
from zcompile.integrations.hf.background import BackgroundSave
from zcompile.integrations.hf.groups import replaced
from zcompile.integrations.hf.recipe import Given, is_config
from zcompile.integrations.hf.saving import SUBFOLDER
from zcompile.integrations.hf.stopping import StopTogether
from zcompile.options import checked
from zcompile.sharding.contexts import gathered
from zcompile.stopping import signals
from zcompile.stores import places
from zcompile.transforms import tiled_loss, wrap

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]

_Base: Any = transformers.Trainer if TYPE_CHECKING else object

patches.take_settings_from_arguments()


class TrainerMixin(_Base):
    """This mixin shards a trainer's model. Put it first: `class Sharded(TrainerMixin, trl.SFTTrainer)`.

    All ranks construct the trainer together, and they train, evaluate and save together.

    Args:
        zcompile: The options of `zcompile.shard`, or a DeepSpeed config whose "auto" values come from `args`.
            The `deepspeed` or `fsdp` setting of `args` serves as well, and options here then add to it.
        background_saves: Go on training while a checkpoint is written.
        *args, **kwargs: The arguments of the underlying trainer.

    Raises:
        ValueError: An option, the config or one of the trainer's arguments asks for what cannot be done.
        ShardingError: The model cannot be sharded.
    """

    def __init__(self, *args: Any, zcompile: Given = None, background_saves: bool = False, **kwargs: Any) -> None:
        self._background_saves = background_saves
        self._starting_save: BackgroundSave | None = None  # Trainer's own saving code is running for this save.
        self._running_save: BackgroundSave | None = None
        self._saved_step = -1
        self._stop = StopTogether()
        self._zcompile = zcompile
        self._zcompile_settings = patches.settings_among(args, kwargs)
        if is_config(zcompile) and self._zcompile_settings:
            raise ValueError("The training arguments have deepspeed or fsdp, so zcompile= cannot be a config too.")
        if not is_config(zcompile):
            checked(cast(Mapping[str, Any], zcompile or {}))
        own = dict(zip(("optimizer", "scheduler"), kwargs.get("optimizers", ())))
        own["optimizer"] = own.get("optimizer") or kwargs.get("optimizer_cls_and_kwargs")
        self._zcompile_replaced = tuple(section for section, given in own.items() if given is not None)
        super().__init__(*args, **kwargs)
        if self.args.enable_jit_checkpoint:
            self._stop.replace_stock_callback(self)
        if hasattr(self, "_forward_redirection"):
            self._forward_redirection = _call_directly
        if generation := getattr(self, "vllm_generation", None):
            generation._iter_named_params = functools.partial(stream_weights, generation.model)

    # Setting up

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        if self.args.torch_compile_backend == "zero3":  # Accelerate takes only the backends that it knows.
            self.args.torch_compile = False
            self.args.torch_compile_backend = None
        return super()._build_accelerator_args(**kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """Swap in our accelerator and shard the model, before Trainer moves the unsharded model to the device."""
        places.require_local(self.args.output_dir, "output_dir")
        if self.args.n_gpu > 1:
            raise ValueError(f"One process sees {self.args.n_gpu} GPUs. Launch with torchrun, one rank for each.")
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator
        self.accelerator._start()
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        if self.model is not None:
            self._shard_model(self.model)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._shard_model(super().call_model_init(trial))

    def _shard_model(self, model: nn.Module) -> nn.Module:
        if compat.dynamo.unwrap_compiled(model) is not model:
            raise ValueError("Pass the model itself, not the result of torch.compile. The trainer compiles it.")
        recipe = self.accelerator._recipe = recipe_for(self._given, self.args, model, self._zcompile_replaced)
        if isinstance(recipe, ConfigRecipe) and self.args.process_index == 0:
            recipe.report()
        self.accelerator._shard(model, trains=True)
        if getattr(self.args, "ds3_gather_for_generation", False):  # This is TRL's switch.
            for name in ("generate", "generate_batch"):
                if hasattr(model, name):
                    wrap.wrap(model, f"_{name}_inside_gathered", _gathered, name)
        return model

    @functools.cached_property
    def _given(self) -> Any:
        """The options or the config to shard with. Options in `zcompile=` add to the training arguments' settings."""
        if not self._zcompile_settings:
            return self._zcompile
        own = cast(Mapping[str, Any], self._zcompile or {})
        given = trainer_settings.as_given(self._zcompile_settings)
        if "deepspeed" in self._zcompile_settings:
            return {**given, "zcompile": {**given.get("zcompile", {}), **own}} if own else given
        return {**given, **own}

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and isinstance(recipe := self.accelerator._recipe, ConfigRecipe):
            self.optimizer: Any = recipe.optimizer(self.model)
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and isinstance(recipe := self.accelerator._recipe, ConfigRecipe):
            self.lr_scheduler: Any = recipe.scheduler(optimizer or self.optimizer, num_training_steps)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    # Under sequence parallelism, where the ranks of a group share one batch

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.accelerator._group_size

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(inputs) // self.accelerator._group_size

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """Evaluate one batch.

        Under sequence parallelism, skip the logits if only the loss is wanted, since a full sequence's logits may not
        fit in memory.
        """
        unwanted = prediction_loss_only and self.accelerator._group_size > 1
        with tiled_loss.loss_only() if unwanted else contextlib.nullcontext():
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    # Saving

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Write the model on the rank that saves. As under DDP, the other ranks need not call this."""
        if not self.args.should_save:
            return
        places.require_local(output_dir or "", "The folder of save_model")
        names.require_filled(self.model)
        with saving.streaming(self.model, later=self._starting_save.weights if self._starting_save else None):
            super()._save(output_dir, state_dict)

    def _save_checkpoint(self, model: nn.Module, trial: Any, *args: Any, **kwargs: Any) -> None:
        """Save a checkpoint.

        Another run may have left a checkpoint of the same name. Its files must not mix with the new files, and must not
        be lost if this save fails.
        """
        self._wait_for_save()
        self._saved_step = self.state.global_step
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}").absolute()
        background = BackgroundSave(folder, self._checkpointed()) if self._can_save_in_background(folder) else None
        rotations: list[Callable[[], None]] = []
        with contextlib.ExitStack() as stack:
            if self.args.save_on_each_node:
                stack.enter_context(checkpoint_folders.postponing_rotation(rotations))
            if self.args.should_save:
                stack.enter_context(checkpoint_folders.writing(folder))
            if background:
                stack.enter_context(background.postponing(self))
                stack.enter_context(replaced(self, _starting_save=background))
            self.accelerator.wait_for_everyone()
            super()._save_checkpoint(model, trial, *args, **kwargs)
        if background:
            background.start(None if self.args.save_only_model else unwrapped(self.optimizer))
            self._running_save = background
        elif self.args.should_save:
            checkpoint_folders.mark_complete(folder)
        if self.args.save_on_each_node:  # No host deletes a checkpoint until every host has finished the new one.
            self.accelerator.wait_for_everyone()
            for rotate in rotations:
                rotate()

    def _can_save_in_background(self, folder: Path) -> bool:
        """Say whether to. A disk on each host needs collectives, and a finished folder must not stay set aside."""
        if not self._background_saves or self.args.save_on_each_node:
            return False
        return not self._checkpoint_group("saving a checkpoint").first(lambda: checkpoint_folders.is_finished(folder))

    def _checkpoint_group(self, what: str) -> CheckpointGroup:
        return CheckpointGroup(runtime_of_model(self.model), what)

    def _wait_for_save(self) -> None:
        if running := self._running_save:
            self._running_save = None
            running.wait()

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        if self._running_save:
            self._running_save.push_if_done()
        if self._stop.is_stopping and self._saved_step != self.state.global_step:
            self._save_checkpoint(model, trial)
            self.control: Any = self.callback_handler.on_save(self.args, self.state, self.control)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._wait_for_save()
        if self._stop.is_stopping and self.state.global_step < self.state.max_steps:
            # Trainer would load the best model, and with a limit of one checkpoint delete the one to resume from.
            with replaced(self.state, best_model_checkpoint=None):
                return super()._finalize_training(*args, **kwargs)
        return super()._finalize_training(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._starting_save:
            optimizer = unwrapped(self.optimizer)
            node_local = self.args.save_on_each_node
            save(Path(output_dir, SUBFOLDER), self._checkpointed(), optimizer, None, keep=1, node_local=node_local)
        if self.args.should_save:
            torch.save(checkpoint_folders.StopsTheStockTrainer(), Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        """Save the random number generators' state, and wait for all ranks.

        Trainer writes its state file next, so that file exists only once every rank has finished its part.
        """
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()

    def _checkpointed(self) -> nn.Module:
        """Return the part of the model to checkpoint. With adapters that is only the trained weights."""
        if not has_adapters(self.model):
            return self.model
        stepped = {param for group in self.optimizer.param_groups for param in group["params"]}
        part = nn.Module()
        for name, param in self.model.named_parameters():
            if param in stepped:
                *path, key = name.split(".")
                owner = part
                for step in path:
                    if not hasattr(owner, step):
                        owner.add_module(step, nn.Module())
                    owner = owner.get_submodule(step)
                owner.register_parameter(key, param)
        return part

    # Loading. Trainer's own code loads adapters, and checkpoints that have no zcompile subfolder.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with signals.listening() if self.args.enable_jit_checkpoint else contextlib.nullcontext():
            patches.state.arguments = None  # From here on, one rank may load a model alone, as to merge adapters.
            self._saved_step = -1
            self._wait_for_save()
            return super().train(self._checkpoint_to_resume(resume_from_checkpoint), *args, **kwargs)

    def _checkpoint_to_resume(self, asked: Any) -> Any:
        """Clear away killed saves. If `asked` is True or names such a save, return the newest finished checkpoint."""
        folder = Path(self.args.output_dir)
        group = self._checkpoint_group("looking for a checkpoint")
        takes_newest = asked is True
        if asked and not takes_newest:
            places.require_local(asked, "resume_from_checkpoint")
            is_here = Path(asked).absolute().parent == folder.absolute()
            takes_newest = group.first(lambda: is_here and checkpoint_folders.is_killed_save(Path(asked)))
        group.each(lambda: checkpoint_folders.recover(folder) if self.args.should_save else None)
        if takes_newest:
            on_disks = group.each(lambda: checkpoint_folders.finished_steps(folder) if self.args.should_save else None)
            on_all = set.intersection(*(set(steps) for steps in on_disks if steps is not None))
            if not on_all:
                raise ValueError(f"There is no finished checkpoint in {folder} to resume from.")
            asked = str(folder / f"checkpoint-{max(on_all)}")
        if asked:
            checkpoint_folders.refuse_foreign(Path(asked))
        return asked

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self._holds_the_model(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif not self.is_in_train:  # In training, the weights are loaded with the optimizer's state.
            load_checkpoint(Path(resume_from_checkpoint, SUBFOLDER), self.model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not checkpoint_folders.is_ours(checkpoint):
            return super()._load_optimizer_and_scheduler(checkpoint)
        load_checkpoint(Path(checkpoint, SUBFOLDER), self._checkpointed(), unwrapped(self.optimizer))
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _load_best_model(self) -> None:
        self._wait_for_save()
        self.accelerator.wait_for_everyone()  # The first rank may still be writing the checkpoint.
        if not self._holds_the_model(self.state.best_model_checkpoint):
            return super()._load_best_model()
        load_checkpoint(Path(self.state.best_model_checkpoint, SUBFOLDER), self.model)

    def _holds_the_model(self, checkpoint: str) -> bool:
        return checkpoint_folders.is_ours(checkpoint) and not has_adapters(self.model)


class Trainer(TrainerMixin, transformers.Trainer):
    """This is `transformers.Trainer`, sharded as `zcompile=` says."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """This is `transformers.Seq2SeqTrainer`, sharded as `zcompile=` says."""


def _call_directly(wrapper: nn.Module, model: nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `method` directly, in place of TRL's forward redirection.

    TRL would patch `forward` so that the call goes through the wrapper. A sharded model does not need that patch, and
    Dynamo fails on it.
    """
    return method(*args, **kwargs)


def _gathered(model: nn.Module, generate: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    with gathered(model):
        return generate(*args, **kwargs)
