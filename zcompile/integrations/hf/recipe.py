"""This module interprets the `zcompile=` argument of a trainer or an accelerator."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from zcompile.deepspeed.keys import BUILT, KEYS
from zcompile.encoded.training import decode_unfrozen
from zcompile.errors import ShardingError
from zcompile.logs import log
from zcompile.options import checked
from zcompile.parallel.sequence import checks as sequence_checks
from zcompile.sharding.masters import keep_master_weights
from zcompile.sharding.module_state import model_of
from zcompile.sharding.shard import shard
from zcompile.transforms import selection

Given = Mapping[str, Any] | str | os.PathLike[str] | None


def is_config(given: Given) -> bool:
    """Say whether `given` is a DeepSpeed config, and not zcompile's options."""
    if given is not None and not isinstance(given, Mapping | str | os.PathLike):
        raise TypeError(f"zcompile= takes a dict of options or a DeepSpeed config, not {type(given).__name__}.")
    if isinstance(given, Mapping):
        return any(key in KEYS or key in BUILT for key in given)
    return given is not None


class Recipe:
    """A recipe shards each model that a trainer or an accelerator prepares, with zcompile's own options."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = checked(options)

    def shard(self, model: nn.Module, trains: bool, mixed_precision: bool) -> None:
        """Shard one model.

        `mixed_precision` says that the trainer or accelerator itself runs the model under autocast. A trained model
        then gets master weights.
        """
        if trains:
            decode_unfrozen(model)
            self._shard_trained(model, mixed_precision)
        else:
            shard(model, **{} if model_of(model) else self._for_helper(model))

    def _shard_trained(self, model: nn.Module, mixed_precision: bool) -> None:
        shard(model, **self.options)
        if mixed_precision:
            keep_master_weights(model)

    def _for_helper(self, model: nn.Module) -> dict[str, Any]:
        """Return the options for a reference or reward model, which never trains and may have other layers."""
        options = {key: value for key, value in self.options.items() if not key.startswith(("tile_", "activations"))}
        if options.get("sequence_parallel", 1) > 1:
            try:
                sequence_checks.find_mixers(sequence_checks.find_stack(model))
            except ShardingError as error:
                del options["sequence_parallel"]
                log.warning("%s runs on unsplit sequences. %s", type(model).__name__, error)
        for key in ("leaf_modules", "fp32_modules"):
            if options.get(key):
                options[key] = [pattern for pattern in options[key] if selection.matches_any(pattern, model)] or None
        return options
