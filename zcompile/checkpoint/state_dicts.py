"""This module handles state dicts that a framework passes to its hooks before it saves them.

Under DDP the first rank writes the file, so only its edits count, and many hooks edit on that rank alone. Here too the
first rank's state dict decides what is saved. If its hooks have left a tensor unchanged, every rank writes its local
shard of that tensor, under the key that the first rank's hooks have given it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zcompile import compat
from zcompile.checkpoint import names, optimizers
from zcompile.checkpoint.group import CheckpointGroup
from zcompile.tensor.subclass import has_local_shard

# A rank describes each entry by the key that its tensor had before the hooks ran. For any other entry, the description
# is a bool that says whether the value is sharded.
_NEW_AND_SHARDED = True


class StateDicts:
    """This class holds state dicts while a framework's hooks run.

    After the hooks, the caller stores the resulting state dicts in `model_state` and `optimizer_states`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # This maps the id of each tensor that was passed to `lend` to that tensor and the model's original.
        self._lent: dict[int, tuple[Tensor, Tensor]] = {}
        self.model_state: dict[str, Any] = {}
        self.optimizer_states: list[tuple[Optimizer, dict[str, Any]]] = []

    def lend(self, state_dict: dict[str, Any], module: nn.Module) -> dict[str, Any]:
        """Record which tensor of `module` each detached tensor in `state_dict` stands for, and return `state_dict`."""
        own = module.state_dict(keep_vars=True)
        for key, value in state_dict.items():
            if isinstance(value, Tensor) and key in own:
                self._lent[id(value)] = (value, own[key])
        return state_dict

    def entries(self, group: CheckpointGroup, unedited: dict[str, Any], facts: dict[str, Any]) -> dict[str, Any]:
        """Return the entries to save instead of the `unedited` ones, with the same keys on all ranks.

        Update `facts` to match.
        """
        former = {id(value): key for key, value in unedited.items() if isinstance(value, Tensor)}
        edited: dict[str, Any] = {}

        def describe() -> dict[str, str | bool]:
            edited.update(self._edited_entries(facts))
            return {key: former.get(id(value), has_local_shard(value)) for key, value in edited.items()}

        described = group.each(describe)
        values: dict[str, Any] = {}

        def choose() -> None:
            for key, kind in described[0].items():
                if kind in unedited:
                    values[key] = unedited[kind]  # type: ignore[index]
                elif all(other.get(key) is _NEW_AND_SHARDED for other in described):
                    values[key] = edited[key]
                else:
                    values[key] = None if group.rank else _unsharded(edited[key])

        group.each(choose)
        return values

    def _edited_entries(self, facts: dict[str, Any]) -> dict[str, Any]:
        own = {key: self._lent.get(id(value), (None, value))[1] for key, value in self.model_state.items()}
        state = names.in_parts({compat.dynamo.plain_key(key): value for key, value in own.items()})
        ties = names.ties(state)
        # A hook that maps every value turns a tied weight into two equal tensors, so tie them again.
        for key, first in facts["ties"].items():
            if key not in ties and key in state and first in state and torch.equal(state[key], state[first]):
                ties[key] = ties.get(first, first)
        facts["ties"] = {key: ties.get(first, first) for key, first in ties.items()}
        facts["trainable"] = [key for key in facts["trainable"] if key in state]
        facts["retied"] = [key for key in facts["retied"] if key in ties]
        if state.keys() != names.stored_state(self._model).keys():
            facts["adapters"] = None
        entries = {f"model.{key}": value for key, value in state.items() if key not in ties}
        prefixes = optimizers.named([optimizer for optimizer, _ in self.optimizer_states])
        for (prefix, optimizer), (_, state_dict) in zip(prefixes, self.optimizer_states):
            entries |= optimizers.entries(prefix, self._model, optimizer, state_dict)
        return entries


def _unsharded(value: Any) -> Any:
    return value.detach().full_tensor().cpu() if hasattr(value, "full_tensor") else value
