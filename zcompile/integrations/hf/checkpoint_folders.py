"""This module manages Trainer's `checkpoint-STEP` folders, so that a kill at any moment leaves one that resumes.

A folder is *finished* once it has Trainer's state file, which is written last. While zcompile writes a folder, the
folder also holds the file that the stock Trainer uses to mark an incomplete checkpoint.
"""

from __future__ import annotations

import contextlib
import functools
import io
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers.trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from zcompile import files
from zcompile.errors import CheckpointError
from zcompile.integrations.hf.groups import replaced
from zcompile.integrations.hf.saving import SUBFOLDER
from zcompile.logs import log
from zcompile.stores import places

INCOMPLETE = "checkpoint-is-incomplete.txt"
_NUMBERED = re.compile(r"checkpoint-(\d+)")
_SET_ASIDE = re.compile(r"\.replaced-[0-9a-f]{8}-(\d+)")
_MAX_STATE_BYTES = 4096 * files.MIB
_ONLY_WITH_ZCOMPILE = (
    f"zcompile wrote this checkpoint, and keeps the optimizer state in the folder {SUBFOLDER}. Resume it with "
    "zcompile.integrations.transformers.Trainer or TrainerMixin, or start a new run from its weights."
)


class StopsTheStockTrainer:
    """This is pickled as the optimizer file. Without that file, the stock Trainer would resume with a new optimizer.

    Unpickling it calls `torch.device` with our message, which `torch.load` allows even with `weights_only`. The call
    fails with an error that quotes the message, so the stock Trainer stops and the user sees why.
    """

    def __reduce__(self) -> Any:
        return torch.device, (_ONLY_WITH_ZCOMPILE,)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Clear `folder` for the save that runs inside the block, and mark it as incomplete.

    A finished checkpoint is moved aside. It is restored if the block raises, and deleted otherwise. From an unfinished
    checkpoint, only the optimizer file, the scheduler file and our subfolder are deleted.
    """
    aside = folder.with_name(f".replaced-{secrets.token_hex(4)}-{folder.name.partition('-')[2]}")
    if (folder / TRAINER_STATE_NAME).exists():
        files.move_folder(folder, aside, TRAINER_STATE_NAME)
    for name in (OPTIMIZER_NAME, SCHEDULER_NAME):
        (folder / name).unlink(missing_ok=True)
    places.remove_tree(folder / SUBFOLDER)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / INCOMPLETE).touch()
    try:
        yield
    except BaseException:
        if aside.exists():
            _restore(aside, folder)
        raise
    with places.cleaning_up(aside):
        places.remove_tree(aside)


def mark_complete(folder: Path) -> None:
    with places.cleaning_up(folder / INCOMPLETE):
        (folder / INCOMPLETE).unlink(missing_ok=True)


def _restore(aside: Path, folder: Path) -> None:
    places.remove_tree(folder)
    files.move_folder(aside, folder, TRAINER_STATE_NAME)


def recover(output_dir: Path) -> None:
    """Undo what killed saves have left. Trainer would count their folders as checkpoints, and delete good ones."""
    for path in sorted(output_dir.glob("*")):
        if found := _SET_ASIDE.fullmatch(path.name):
            folder = output_dir / f"checkpoint-{found[1]}"
            if is_finished(path) and not is_finished(folder):
                _restore(path, folder)
            with places.cleaning_up(path):
                places.remove_tree(path)
        elif _NUMBERED.fullmatch(path.name) and (path / INCOMPLETE).exists():
            if is_finished(path):
                mark_complete(path)
                continue
            log.warning("%s was never finished, so it is removed.", path)
            with places.cleaning_up(path):
                places.remove_tree(path)


def is_finished(folder: Path) -> bool:
    try:
        files.read_json(folder / TRAINER_STATE_NAME, _MAX_STATE_BYTES)
    except (FileNotFoundError, NotADirectoryError, files.Unreadable):
        return False
    return True


def is_killed_save(folder: Path) -> bool:
    return (folder / INCOMPLETE).exists() and not is_finished(folder)


def finished_steps(output_dir: Path) -> list[int]:
    """Return the steps of the finished checkpoints, newest first."""
    steps = {int(found[1]): path for path in output_dir.glob("*") if (found := _NUMBERED.fullmatch(path.name))}
    finished = [step for step in sorted(steps, reverse=True) if is_finished(steps[step])]
    for step in steps.keys() - set(finished):
        if step > max(finished, default=-1):
            log.warning("%s was never finished, so it is passed over.", steps[step])
    return finished


@contextlib.contextmanager
def postponing_rotation(rotations: list[Callable[[], None]]) -> Iterator[None]:
    """Inside the block, Trainer deletes no old checkpoint. The calls that would do so are added to `rotations`."""
    rotate = transformers.trainer.rotate_checkpoints

    def note(*args: Any, **kwargs: Any) -> None:
        rotations.append(functools.partial(rotate, *args, **kwargs))

    with replaced(transformers.trainer, rotate_checkpoints=note):
        yield


def is_ours(checkpoint: str | Path) -> bool:
    """Say whether to resume from our subfolder.

    If the stock Trainer has also saved its optimizer file in `checkpoint`, that file is newer, so the answer is False.
    """
    return Path(checkpoint, SUBFOLDER).is_dir() and not _has_stock_optimizer(Path(checkpoint))


def _has_stock_optimizer(checkpoint: Path) -> bool:
    if not (checkpoint / OPTIMIZER_NAME).exists():
        return False
    with open(checkpoint / OPTIMIZER_NAME, "rb") as file:
        return _ONLY_WITH_ZCOMPILE[:30].encode() not in file.read(io.DEFAULT_BUFFER_SIZE)


def refuse_foreign(checkpoint: Path) -> None:
    """Refuse a checkpoint whose optimizer state we cannot read. Trainer would silently go on with a new optimizer."""
    had_state = (checkpoint / SCHEDULER_NAME).exists() or any(checkpoint.glob("global_step*"))
    if had_state and not is_ours(checkpoint) and not _has_stock_optimizer(checkpoint):
        raise CheckpointError(
            f"{checkpoint} has no optimizer state that zcompile can read; DeepSpeed or FSDP may have written it. "
            "Start a new run from its weights, with from_pretrained."
        )
