"""This module works out where each element of each tensor lies in DeepSpeed's files.

At stages 1 and 2, a group's parameters are concatenated, and the result is cut into one equal partition for each rank.
At stage 3, each parameter is cut into one equal piece for each rank, and a rank's partition is the concatenation of its
pieces. A universal checkpoint has a file for each tensor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zcompile.checkpoint.deepspeed.files import Files
from zcompile.errors import CheckpointError

MASTER = "fp32"
_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_UNIVERSAL = "zero/optimizer_state.pt"


class Spread(NamedTuple):
    """A `Spread` locates one tensor in DeepSpeed's partitions.

    Element `i` of the flattened tensor is in partition `(first + i) // size`, at offset `skip + (first + i) % size`.
    """

    shape: Sequence[int]
    dtype: torch.dtype
    partition: Callable[[int], Tensor]
    size: int
    first: int = 0
    skip: int = 0

    def read(self, start: int, stop: int) -> Tensor:
        pieces = []
        place = self.first + start
        while place < self.first + stop:
            rank, inside = divmod(place, self.size)
            count = min(self.size - inside, self.first + stop - place)
            pieces.append(self.partition(rank).reshape(-1).narrow(0, self.skip + inside, count))
            place += count
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def unpartitioned(tensor: Tensor) -> Spread:
    return Spread(tensor.shape, tensor.dtype, lambda _: tensor.detach(), tensor.numel())


class Contents:
    """`Contents` lists a checkpoint's tensors.

    The list comes from the first rank's files. The other ranks' files are opened only to check them, to read their
    elements, or to get this rank's own buffers and `client_state`.
    """

    def __init__(self, files: Files, rank: int, world: int) -> None:
        self._files = files
        self._world = 0
        # Each needed file has a function here that raises if the file is wrong.
        self.checks: dict[str, Callable[[], object]] = {}
        self.partitioned = _WHOLE_MODEL not in files.names and any(map(_is_ranks_model, files.names))
        self.model: dict[str, Any] = files[self._model_file(0)]
        # This maps each trained parameter's name to its master weight and its optimizer state.
        self.trained: dict[str, dict[str, Any]] = {}
        self.groups: list[dict[str, Any]] = []
        self.scaler: Any = None
        if self.model.get("param_shapes") is not None:
            self._index(self.model["param_shapes"])
        self.frozen = dict(self._frozen())
        if self.partitioned and self._world == world:  # Each rank saved its own buffers and `client_state`.
            self.model = self._of_same_save(self._model_file, _model_marks, rank)

    def _of_same_save(self, name: Callable[[int], str], marks: Callable[[Any], object], rank: int) -> Any:
        """Return the contents of the file of `rank`, or raise if it is not from the same save as the first rank's.

        Saving again under the same tag overwrites the files, so a job that died while saving leaves files of two saves.
        `marks` extracts the values that all files of one save have in common.
        """
        saved = self._files[name(rank)]
        if marks(saved) != marks(self._files[name(0)]):
            raise CheckpointError(f"{self._files.folder / name(rank)} and {name(0)} are not of the same save.")
        return saved

    def _need_each(self, name: Callable[[int], str], marks: Callable[[Any], object]) -> None:
        self.checks |= {
            name(rank): functools.partial(self._of_same_save, name, marks, rank) for rank in range(self._world)
        }

    def _model_file(self, rank: int) -> str:
        return f"zero_pp_rank_{rank}_{_WHOLE_MODEL}" if self.partitioned else _WHOLE_MODEL

    def _optimizer_file(self, rank: int) -> str:
        return f"{self._prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"

    @functools.cached_property
    def _prefix(self) -> str:
        return "bf16_" * any(name.startswith("bf16_") for name in self._files.names)

    def _index(self, shapes: list[dict[str, torch.Size]]) -> None:
        universal = "zero" in self._files.names
        outer = self._files[_UNIVERSAL] if universal else self._outer(0)
        counts = outer["partition_count"]
        if isinstance(outer.get("base_optimizer_state"), list):
            raise self._files.unreadable("it was written with elastic_checkpoint")
        if isinstance(counts, list) and len(set(counts)) > 1:
            raise self._files.unreadable("its groups are spread over different ranks, as with expert parallelism")
        self._world = counts[0] if isinstance(counts, list) else counts
        self.scaler = outer.get("loss_scaler")
        for group in outer.get("param_groups") or _inner(outer)["param_groups"]:
            self.groups.append(group | {"params": [name for run in group["params"] for name in shapes[run]]})
            for run in group["params"]:
                found = self._universal(outer, run, shapes[run]) if universal else self._flat(run, shapes[run])
                # Older releases of DeepSpeed's fused Adam keep the step count in the group, not with each parameter.
                self.trained |= {name: _step_of(group) | values for name, values in found}
        if not universal:
            self._need_each(self._optimizer_file, _optimizer_marks)

    def _outer(self, rank: int) -> dict[str, Any]:
        return self._files[self._optimizer_file(rank)]["optimizer_state_dict"]

    def _partition(self, run: int, key: str, rank: int) -> Tensor:
        return _run_state(self._outer(rank), run)[key].detach()

    def _flat(self, run: int, shapes: dict[str, torch.Size]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the state of each parameter in a `run`, which is a parameter group, or at stage 3 a sub-group."""
        state = _run_state(self._outer(0), run)
        offset = 0
        flats = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.ndim}
        paddings = self._outer(0).get("param_alignment_paddings")
        for number, (name, shape) in enumerate(shapes.items()):
            if self.partitioned:
                size = math.ceil(math.prod(shape) / self._world)
                place = (size, 0, offset)
                taken = size
            else:  # The master weights may lack the padding that the moments have.
                place = (max(flat.numel() for flat in flats.values()), offset, 0)
                taken = math.prod(shape) + (paddings[run][number] if paddings else 0)
            partition = functools.partial(self._partition, run)
            yield name, state | {
                key: Spread(shape, flat.dtype, functools.partial(partition, key), *place) for key, flat in flats.items()
            }  # fmt: skip
            offset += taken

    def _universal(
        self, outer: dict[str, Any], run: int, shapes: dict[str, torch.Size]
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the state of each parameter in a universal checkpoint. DeepSpeed converts only Adam's state."""
        for name, shape in shapes.items():
            paths = {key: f"zero/{name}/{key}.pt" for key in (MASTER, "exp_avg", "exp_avg_sq")}
            self.checks |= {path: functools.partial(self._converted, path, shape, 0) for path in paths.values()}
            step = _step_of(_run_state(outer, run)) if self.partitioned else self._universal_step(name)
            yield name, step | {
                key: Spread(shape, torch.float32, functools.partial(self._converted, path, shape), math.prod(shape))
                for key, path in paths.items()
            }  # fmt: skip

    def _universal_step(self, name: str) -> dict[str, Any]:
        path = f"zero/{name}/step.pt"
        return {"step": self._files.map(path)} if (self._files.folder / path).exists() else {}

    def _converted(self, path: str, shape: torch.Size, _: int) -> Tensor:
        value = self._files.map(path)
        value = value["param"] if isinstance(value, dict) else value
        if value.numel() != math.prod(shape):
            raise CheckpointError(f"{self._files.folder / path} has shape {list(value.shape)}, not {list(shape)}.")
        return value.detach()

    def _frozen(self) -> Iterator[tuple[str, Spread]]:
        """Yield the frozen parameters of stage 3. At lower stages, the model's state dict has them unsharded."""
        shapes = self.partitioned and self.model.get("frozen_param_shapes")
        if shapes:
            self._need_each(self._model_file, _model_marks)
        for name, shape in (shapes or {}).items():
            first = self._fragment(name, 0)
            yield name, Spread(shape, first.dtype, functools.partial(self._fragment, name), first.numel())

    def _fragment(self, name: str, rank: int) -> Tensor:
        return self._files[self._model_file(rank)]["frozen_param_fragments"][name].detach()


def _is_ranks_model(name: str) -> bool:
    return name.startswith("zero_pp_rank_") and name.endswith(_WHOLE_MODEL)


def _inner(outer: dict[str, Any]) -> dict[str, Any]:
    """Return the state dict of the torch optimizer inside DeepSpeed's wrapper."""
    return outer["optimizer_state_dict" if "fp32_flat_groups" in outer else "base_optimizer_state"]


def _run_state(outer: dict[str, Any], run: int) -> dict[str, Any]:
    masters = outer["fp32_flat_groups" if "fp32_flat_groups" in outer else "single_partition_of_fp32_groups"]
    return {MASTER: masters[run], **_inner(outer)["state"].get(run, {})}


def _step_of(values: dict[str, Any]) -> dict[str, Any]:
    return {"step": values["step"]} if "step" in values else {}


def _model_marks(saved: dict[str, Any]) -> object:
    return saved.get("global_steps"), saved.get("param_shapes"), saved.get("frozen_param_shapes")


def _optimizer_marks(saved: dict[str, Any]) -> object:
    """Return what all files of one save have in common: the step counts and the sizes of the moments."""
    outer = saved["optimizer_state_dict"]
    inner = _inner(outer)
    steps = [float(part["step"]) for part in (*inner["param_groups"], *inner["state"].values()) if "step" in part]
    sizes = [value.shape for state in inner["state"].values() for value in state.values() if isinstance(value, Tensor)]
    return outer["partition_count"], steps, sizes
