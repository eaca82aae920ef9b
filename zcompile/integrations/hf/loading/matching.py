"""This module finds the source of each of a model's tensors, by transformers' rules for renaming and converting."""

from __future__ import annotations

import copy
import dataclasses
import functools
import re
from typing import Any

from torch import Tensor
from transformers import core_model_loading
from transformers.core_model_loading import Concatenate, MergeModulelist

from zcompile.errors import CheckpointError
from zcompile.integrations.hf.loading.sources import Source, Stack


@dataclasses.dataclass
class Conversion:
    """A conversion makes some of the model's tensors by one of transformers' rules, from whole stored tensors."""

    rule: Any
    inputs: dict[str, dict[str, Source]]  # For each of the rule's patterns, these are the sources by stored key.

    def simplified(self, key: str) -> Source | Conversion:
        """Return a source if the rule only stacks experts or aligns memory, so that a rank reads only its own part."""
        steps = [step for step in self.rule.operations if type(step).__name__ != "Force16BytesAlignment"]
        lists = [list(self.inputs.get(pattern, {}).values()) for pattern in self.rule.source_patterns]
        kinds = [(type(step), getattr(step, "dim", None)) for step in steps]
        if not steps and [len(sources) for sources in lists] == [1]:
            return lists[0][0]
        stacks = kinds == [(MergeModulelist, 0), (Concatenate, 1)][: min(len(lists), 2)]
        if (
            not stacks
            or len(self.rule.target_patterns) > 1
            or any(getattr(s, "num_shards_attribute", 0) for s in steps)
        ):
            return self
        if len({len(sources) for sources in lists}) > 1:
            raise CheckpointError(f"The files lack some matrices of the experts that make up {key}.")
        return Stack.of(key, list(zip(*lists)))

    def run(self, key: str, model: Any) -> dict[str, Tensor]:
        rule = copy.deepcopy(self.rule)
        for pattern, sources in self.inputs.items():
            for stored, source in sources.items():
                rule.add_tensor(key, stored, pattern, functools.partial(source.__getitem__, ...))
        values = rule.convert(key, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in values.items()}


def match(model: Any, stored: dict[str, Source], rules: list[Any]) -> tuple[dict[str, Source | Conversion], list[str]]:
    """Return the sources by the model's keys, and the stored keys that the model does not use."""
    state = model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    sources: dict[str, Any] = {}
    unused = []
    for name in sorted(stored, key=core_model_loading.dot_natural_key):
        key, pattern = core_model_loading.rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if key not in state and name in state:
            key = name
            pattern = None
        if key not in state:
            unused.append(name)
        elif pattern is None:
            sources[key] = stored[name]
        else:
            rule = next(rule for rule in converters if pattern in rule.source_patterns)
            sources.setdefault(key, Conversion(rule, {})).inputs.setdefault(pattern, {})[name] = stored[name]
    model._weight_conversions = [rule for rule in rules if rule.was_used()]  # Saving reverts these.
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    buffers = {key.removeprefix(f"{model.base_model_prefix}.") for key, _ in model.named_buffers()}
    unused = [key for key in unused if key.removeprefix(f"{model.base_model_prefix}.") not in buffers]
    sources = {key: s.simplified(key) if isinstance(s, Conversion) else s for key, s in sources.items()}
    return sources, [key for key in unused if not any(re.search(pattern, key) for pattern in ignored)]


def values_of(model: Any, key: str, source: Source | Conversion) -> dict[str, Any]:
    """Return what `source` gives, by key: the unread source itself, or all tensors that a conversion makes."""
    return source.run(key, model) if isinstance(source, Conversion) else {key: source}
