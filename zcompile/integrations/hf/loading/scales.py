"""This module pairs the fp8 and MXFP4 weights in a model's files with their scales."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from zcompile.encoded import formats
from zcompile.encoded.formats import Format
from zcompile.encoded.tensor import Encoded, Reading
from zcompile.errors import CheckpointError, some
from zcompile.integrations.hf.loading.sources import Rows, Source, Stack, reshaped

METHODS = ("fp8", "mxfp4")
_USUAL_BLOCK = (128, 128)
# These scale a layer's input for fp8 kernels. Here the input stays in the model's dtype, so it needs none.
_OF_ACTIVATIONS = ("activation_scale", "input_scale")


@dataclasses.dataclass(frozen=True)
class Scaled(Rows):
    """This source decodes as it reads. A `transposed` weight is stored with its last two dimensions swapped."""

    codes: Source
    scales: Source
    format: Format
    transposed: bool

    @classmethod
    def of(cls, codes: Source, scales: Source, format: Format, transposed: bool = False) -> Scaled:
        unit = format.rows_of_a_scale(len(codes.shape))

        def read(start: int, stop: int) -> Tensor:
            first = start // unit
            values = formats.decode(
                codes[(slice(first * unit, stop),)], scales[(slice(first, -(-stop // unit)),)], format
            )
            values = values[start - first * unit :]
            return values.mT if transposed else values

        shape = format.shape_of(tuple(codes.shape))
        shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        return cls(shape, torch.float32, read, codes, scales, format, transposed)

    def empty_parameter(self, dtype: torch.dtype) -> nn.Parameter:
        """Return an encoded weight of this form on the meta device."""
        codes = torch.empty(self.codes.shape, dtype=torch.uint8, device="meta")
        scale_dtype = torch.float32 if self.scales.dtype.is_floating_point else torch.uint8
        scales = torch.empty(self.scales.shape, dtype=scale_dtype, device="meta")
        like = torch.empty(self.format.shape_of(tuple(codes.shape)), device="meta")
        like = like.mT if self.transposed else like
        weight = Encoded.of(codes, scales, Reading(self.format, (dtype,)), like.shape, like.stride())
        weight.awaits_training = True
        return nn.Parameter(weight, requires_grad=False)


def pair(stored: dict[str, Source], settings: Mapping[str, Any]) -> None:
    """Replace each encoded weight and its scales in `stored` with one source. `settings` is the quantization config."""
    for key in list(stored):
        if key.endswith("_scale_inv") and settings["quant_method"] == "fp8":
            name = key.removesuffix("_scale_inv")
            stored[name] = _fp8(
                name, stored.get(name), stored.pop(key), settings.get("weight_block_size", _USUAL_BLOCK)
            )
        elif key.endswith("_scales") and settings["quant_method"] == "mxfp4":
            name = key.removesuffix("_scales")
            stored[name] = _mxfp4(name, stored.pop(f"{name}_blocks", None), stored.pop(key))
        elif key.endswith(_OF_ACTIVATIONS):
            del stored[key]
    unscaled = [
        key
        for key, s in stored.items()
        if key.endswith("_blocks") or (s.dtype.is_floating_point and s.dtype.itemsize == 1)
    ]
    if unscaled:
        raise CheckpointError(f"The files have no scales that zcompile knows for {some(unscaled)}.")


def refuse_unused(keys: list[str]) -> None:
    """Raise if one of the stored `keys`, which the model does not use, is a scale. Its weight would be garbage."""
    if scales := [key for key in keys if key.endswith(("_scale_inv", ".weight_scale", "_proj_scales"))]:
        raise CheckpointError(
            f"The files hold scales that nothing uses: {some(scales)}. The quantization_config in the model's config "
            "must describe them, as fp8 or mxfp4."
        )


def _fp8(name: str, codes: Source | None, scales: Source, block: Any) -> Scaled:
    if codes is None or codes.dtype not in formats.EXPONENT_BITS or len(codes.shape) < 2:
        found = "no such weight" if codes is None else f"that weight as {codes.dtype}{list(codes.shape)}"
        raise CheckpointError(f"{name}_scale_inv is the scale of an fp8 matrix, but the files have {found}.")
    *leading, rows, columns = codes.shape
    if math.prod(scales.shape) == math.prod(leading):
        block = (rows, columns)
    elif not (isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        raise CheckpointError(f"{name} has several scales, but weight_block_size is {block!r}, and not two sizes.")
    expected = (*leading, -(-rows // block[0]), -(-columns // block[1]))
    if tuple(scales.shape) != expected and math.prod(scales.shape) != math.prod(leading):
        raise CheckpointError(
            f"{name}_scale_inv has shape {list(scales.shape)}, but blocks of {list(block)} need {list(expected)}."
        )
    format = Format(formats.EXPONENT_BITS[codes.dtype], 1, *block)
    return Scaled.of(reshaped(codes, codes.shape, torch.uint8), _as_scales(name, scales, expected), format)


def _mxfp4(name: str, blocks: Source | None, scales: Source) -> Scaled:
    expected = (*scales.shape, formats.MXFP4.block_columns // 2)
    if blocks is None or (tuple(blocks.shape), blocks.dtype) != (expected, torch.uint8) or len(expected) != 4:
        raise CheckpointError(f"{name}_scales needs {name}_blocks, as bytes of shape {list(expected)}, for experts.")
    codes = reshaped(blocks, (*expected[:-2], math.prod(expected[-2:])), torch.uint8)
    return Scaled.of(codes, _as_scales(name, scales, tuple(scales.shape)), formats.MXFP4, transposed=True)


def _as_scales(name: str, scales: Source, shape: tuple[int, ...]) -> Source:
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return reshaped(scales, shape, torch.uint8)
    if scales.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise CheckpointError(f"The scales of {name} are {scales.dtype}, and neither floats nor exponents.")
    return reshaped(scales, shape, scales.dtype)


def as_scaled(key: str, source: Any) -> Scaled | None:
    """Return `source` as one encoded weight, if it is one or if it stacks experts of one format."""
    if not isinstance(source, Stack):
        return source if isinstance(source, Scaled) else None
    experts: Any = source.experts
    matrices = [matrix for expert in experts for matrix in expert]
    if len({isinstance(matrix, Scaled) and (matrix.format, matrix.scales.dtype) for matrix in matrices}) > 1:
        return None
    if not isinstance(matrices[0], Scaled):
        return None
    # No block may span two matrices, so after a partial block the scales are repeated for smaller blocks.
    format = matrices[0].format
    rows = math.gcd(format.block_rows, *(matrix.shape[0] for matrix in experts[0][:-1]))
    codes = Stack.of(key, [[matrix.codes for matrix in expert] for expert in experts])
    scales = Stack.of(key, [[_scales_for_blocks(matrix, rows) for matrix in expert] for expert in experts])
    return Scaled.of(codes, scales, format._replace(block_rows=rows))


def _scales_for_blocks(matrix: Scaled, rows: int) -> Rows:
    def read(start: int, stop: int) -> Tensor:
        return matrix.scales[...].repeat_interleave(matrix.format.block_rows // rows, 0)[start:stop]

    return Rows((-(-matrix.shape[0] // rows), *matrix.scales.shape[1:]), matrix.scales.dtype, read)
