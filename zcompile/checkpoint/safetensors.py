"""This module writes safetensors files one tensor at a time.

The library's own writer needs all of a file's tensors at once.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zcompile import progress
from zcompile.control.wire import raw_bytes
from zcompile.errors import CheckpointError
from zcompile.stores import places
from zcompile.stores.places import Place
from zcompile.stores.urls import Url

Spec = tuple[torch.dtype, Sequence[int]]
FILE_BYTES = 5 * 10**9
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_WEIGHTS = re.compile(r"(model|diffusion_pytorch_model)(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
CODES = {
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
    total = sum(map(data_bytes, files.values()))
    where = {key: name for name, file in files.items() for key in file}
    return {INDEX: {"metadata": {"total_size": total}, "weight_map": where}} if len(files) > 1 else {}


def write_folder(
    folder: Place, files: Mapping[str, Mapping[str, Spec]], values: Iterator[Tensor], documents: Mapping[str, Any]
) -> None:
    with replacing(folder) as staging:
        for name, specs in files.items():
            (staging.path / name).parent.mkdir(parents=True, exist_ok=True)
            write_file(staging.path / name, specs, values, {"format": "pt"})
            staging.finish(staging.path / name)
        for name, document in documents.items():
            places.write(staging.path / name, json.dumps(document, indent=2).encode())


class Staging:
    """An export's files are written to the local folder `path`, and wait in `hidden` until all are complete.

    For a local export the two are the same folder.
    """

    def __init__(self, path: Path, hidden: Place) -> None:
        self.path = path
        self._hidden = hidden
        self.finished: set[Path] = set()  # These paths are relative to `path`.

    def finish(self, file: Path) -> None:
        """Note that `file` is complete. A store gets it at once, so that the local disk holds one file at a time."""
        name = file.absolute().relative_to(self.path.absolute())
        self.finished.add(name)
        if isinstance(self._hidden, Url):
            (self._hidden / name.parent).mkdir()
            with progress.bar(f"Uploading {name}", file.stat().st_size) as advance:
                (self._hidden / name).upload(file, advance)
            file.unlink()


@contextlib.contextmanager
def replacing(folder: Place) -> Iterator[Staging]:
    """Yield a `Staging` to write to. If the block succeeds, its files replace an earlier export in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in places.inside(folder, ".exporting-*"):
        _remove(stale)
    hidden = folder / f".exporting-{secrets.token_hex(4)}"
    hidden.mkdir()
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, hidden)
        local = (
            hidden if isinstance(hidden, Path) else stack.enter_context(tempfile.TemporaryDirectory(prefix="zcompile-"))
        )
        yield (staging := Staging(Path(local), hidden))
        for file in [path for path in staging.path.rglob("*") if path.is_file()]:
            staging.finish(file)
        new = staging.finished
        for inside in {path.parent for path in new if _WEIGHTS.fullmatch(path.name)}:
            for old in sorted(places.inside(folder / inside), key=lambda path: path.suffix != ".json"):
                whole_again = ("-of-" not in old.name and old.suffix != ".json") and inside / old.name in new
                if _WEIGHTS.fullmatch(old.name) and not whole_again:
                    old.unlink()
        for path in sorted(new, key=lambda path: (path.suffix != ".safetensors", path)):
            (folder / path.parent).mkdir(parents=True, exist_ok=True)
            places.move(hidden / path, folder / path)
    places.sync(folder)


def _remove(staged: Place) -> None:
    with places.cleaning_up(staged):
        places.remove_tree(staged)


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
    with open(path, "wb") as file, progress.bar("Exporting weights", end) as advance:
        file.write(len(text).to_bytes(8, "little") + text)
        for dtype, _ in specs.values():
            value = next(values).to_dense().to(dtype).contiguous().cpu()
            file.write(raw_bytes(value))
            advance(value.nbytes)
            del value
        file.flush()
        os.fsync(file.fileno())


def data_bytes(specs: Mapping[str, Spec]) -> int:
    return sum(map(_nbytes, specs.values()))


def cast(stored: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
    return asked if asked and stored.is_floating_point else stored


def _code(key: str, dtype: torch.dtype) -> str:
    if dtype not in CODES:
        raise CheckpointError(f"{key} is {dtype}, which safetensors cannot hold. Use zcompile.full_state_dict.")
    return CODES[dtype]


def _nbytes(spec: Spec) -> int:
    return math.prod(spec[1]) * spec[0].itemsize
