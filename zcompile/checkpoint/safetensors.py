"""This module writes safetensors files one tensor at a time.

The library's own writer needs all of a file's tensors at once.
"""

from __future__ import annotations

import contextlib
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
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_WEIGHTS = re.compile(r"(model|diffusion_pytorch_model)(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64"},
    **{torch.float8_e4m3fnuz: "F8_E4M3FNUZ", torch.float8_e5m2fnuz: "F8_E5M2FNUZ", torch.float8_e8m0fnu: "F8_E8M0"},
    torch.float4_e2m1fn_x2: "F4",
    **{
        getattr(torch, f"{sign}int{bits}"): f"{code}{bits}"
        for sign, code in (("", "I"), ("u", "U"))
        for bits in (8, 16, 32, 64)
    },
}


def deal(specs: Mapping[str, Spec], file_bytes: int | None = None) -> dict[str, dict[str, Spec]]:
    """Divide the tensors among files, and return each file's tensors in the order to write them."""
    files: list[dict[str, Spec]] = [{}]
    filled = 0
    for key, spec in specs.items():
        _code(key, spec[0])
        if files[-1] and filled + _nbytes(spec) > (file_bytes or FILE_BYTES):
            files.append({})
            filled = 0
        files[-1][key] = spec
        filled += _nbytes(spec)
    ordered = list(map(widest_first, files))
    if len(files) == 1:
        return {SINGLE: ordered[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": file for number, file in enumerate(ordered, 1)}


def widest_first(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Sort tensors by element size, widest first, so that all are aligned in the file."""
    return dict(sorted(specs.items(), key=lambda item: -item[1][0].itemsize))


def index_of(files: Mapping[str, Mapping[str, Spec]]) -> dict[str, Any]:
    """Return the index that maps each key to its file, in a dict keyed by the index's own file name.

    The dict is empty for a single file, which needs no index.
    """
    total = sum(_nbytes(spec) for file in files.values() for spec in file.values())
    where = {key: name for name, file in files.items() for key in file}
    return {INDEX: {"metadata": {"total_size": total}, "weight_map": where}} if len(files) > 1 else {}


def write_folder(
    folder: Path, files: Mapping[str, Mapping[str, Spec]], values: Iterator[Tensor], documents: Mapping[str, Any]
) -> None:
    with replacing(folder) as staging:
        for name, specs in files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            write_file(staging / name, specs, values, {"format": "pt"})
        for name, document in documents.items():
            folders.write(staging / name, json.dumps(document, indent=2).encode())


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder to write to. If the block succeeds, its files replace an earlier export in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob(".exporting-*"):
        shutil.rmtree(stale)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=folder) as name:
        yield (staging := Path(name))
        new = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        for place in {path.parent for path in new if _WEIGHTS.fullmatch(path.name)}:
            for old in sorted((folder / place).glob("*"), key=lambda path: path.suffix != ".json"):
                whole_again = ("-of-" not in old.name and old.suffix != ".json") and place / old.name in new
                if _WEIGHTS.fullmatch(old.name) and not whole_again:
                    old.unlink()
        for path in sorted(new, key=lambda path: path.suffix != ".safetensors"):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (staging / path).replace(folder / path)
    folders.sync(folder)


def write_file(
    path: Path, specs: Mapping[str, Spec], values: Iterator[Tensor], metadata: Mapping[str, str] | None
) -> None:
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for key, (dtype, shape) in specs.items():
        start = end
        end = end + _nbytes((dtype, shape))
        # safetensors counts 4-bit values, and torch counts pairs of them.
        sizes = [*shape[:-1], 2 * shape[-1]] if dtype == torch.float4_e2m1fn_x2 else list(shape)
        header[key] = {"dtype": _code(key, dtype), "shape": sizes, "data_offsets": [start, end]}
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


def data_bytes(path: Path) -> int:
    with open(path, "rb") as file:
        return path.stat().st_size - 8 - int.from_bytes(file.read(8), "little")


def cast(stored: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
    return asked if asked and stored.is_floating_point else stored


def _code(key: str, dtype: torch.dtype) -> str:
    if dtype not in _CODES:
        raise CheckpointError(f"{key} is {dtype}, which safetensors cannot hold. Use zcompile.full_state_dict.")
    return _CODES[dtype]


def _nbytes(spec: Spec) -> int:
    return math.prod(spec[1]) * spec[0].itemsize
