"""Writes safetensors files one tensor at a time. The library's own writer needs all of a file's tensors at once."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zcompile.checkpoint import folder as folders
from zcompile.control.wire import raw_bytes
from zcompile.errors import CheckpointError

Spec = tuple[torch.dtype, Sequence[int]]
FILE_BYTES = 5 * 10**9
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64"},
    **{
        getattr(torch, f"{sign}int{bits}"): f"{code}{bits}"
        for sign, code in (("", "I"), ("u", "U"))
        for bits in (8, 16, 32, 64)
    },
}


def deal(specs: Mapping[str, Spec]) -> dict[str, dict[str, Spec]]:
    """Each file's tensors, in the order to write them: the widest first, so that all are aligned."""
    files: list[dict[str, Spec]] = [{}]
    filled = 0
    for key, spec in specs.items():
        if spec[0] not in _CODES:
            raise CheckpointError(f"{key} is {spec[0]}, which safetensors cannot hold. Use zcompile.full_state_dict.")
        if files[-1] and filled + _nbytes(spec) > FILE_BYTES:
            files.append({})
            filled = 0
        files[-1][key] = spec
        filled += _nbytes(spec)
    ordered = [dict(sorted(file.items(), key=lambda item: -item[1][0].itemsize)) for file in files]
    if len(files) == 1:
        return {SINGLE: ordered[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": file for number, file in enumerate(ordered, 1)}


def write_folder(
    folder: Path, files: Mapping[str, Mapping[str, Spec]], values: Iterator[Tensor], documents: Mapping[str, Any]
) -> None:
    """An earlier export in `folder` is replaced only when all is written, and is never mixed with this one."""
    if len(files) > 1:
        total = sum(_nbytes(spec) for file in files.values() for spec in file.values())
        where = {key: name for name, file in files.items() for key in file}
        documents = {**documents, INDEX: {"metadata": {"total_size": total}, "weight_map": where}}
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob(".exporting-*"):
        shutil.rmtree(stale)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=folder) as staging:
        for name, specs in files.items():
            _write_file(Path(staging, name), specs, values)
        for name, document in documents.items():
            folders.write(Path(staging, name), json.dumps(document, indent=2).encode())
        for old in sorted(folder.iterdir(), key=lambda path: path.name != INDEX):
            if _WEIGHTS.fullmatch(old.name) and not (old.name == SINGLE and SINGLE in files):
                old.unlink()
        for name in (*files, *documents):
            Path(staging, name).replace(folder / name)
    folders.sync(folder)


def _write_file(path: Path, specs: Mapping[str, Spec], values: Iterator[Tensor]) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, spec in specs.items():
        start, end = end, end + _nbytes(spec)
        header[key] = {"dtype": _CODES[spec[0]], "shape": list(spec[1]), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for dtype, _ in specs.values():
            value = next(values).to_dense().to(dtype).contiguous().cpu()
            file.write(raw_bytes(value))
            del value
        file.flush()
        os.fsync(file.fileno())


def _nbytes(spec: Spec) -> int:
    return math.prod(spec[1]) * spec[0].itemsize
