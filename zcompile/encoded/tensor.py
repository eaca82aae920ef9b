"""This module implements `Encoded`, the tensor class of an encoded weight and of its views."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.encoded import formats
from zcompile.encoded.formats import Format
from zcompile.encoded.replacing import replace_with_dense
from zcompile.errors import ShardingError
from zcompile.ops.traits import describe, replace
from zcompile.tensor.read import read
from zcompile.tensor.subclass import ShardedTensor, Traced

_VALUES_AT_ONCE = 2**25  # Eager decoding needs several float32 temporaries, so it goes in pieces of this size.


class Reading(NamedTuple):
    """A reading says how a tensor's values come from the parts, beside the tensor's own sizes and strides."""

    format: Format
    casts: tuple[torch.dtype, ...]  # The decoded values pass through these dtypes. The last one is the tensor's.
    offset: int = 0


class Encoded(Tensor):
    """This is a view of the contiguous tensor that `codes` and `scales` decode to.

    Views and casts are lazy, so autograd saves no decoded copy. A parameter of this class cannot be trained or written.
    Setting its `requires_grad`, or assigning its `.data`, makes it an ordinary parameter. All ranks do so together.
    """

    codes: Tensor
    scales: Tensor
    reading: Reading
    awaits_training = False  # A dense weight would be trainable, since nobody has frozen this one.

    __torch_function__ = compat.tensors.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(codes: Tensor, scales: Tensor, reading: Reading, size: Sequence[int], stride: Sequence[int]) -> Encoded:
        tensor = compat.tensors.make_wrapper(Encoded, size, stride, reading.offset, reading.casts[-1], codes.device)
        tensor.codes = codes
        tensor.scales = scales
        tensor.reading = reading
        return tensor

    def __tensor_flatten__(self) -> tuple[list[str], Reading]:
        return ["codes", "scales"], self.reading

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], reading: Reading, size: Any, stride: Any) -> Encoded:
        return Encoded.of(parts["codes"], parts["scales"], reading, size, stride)

    @classmethod
    @compat.dynamo.never_traced
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operator = describe(op)
        kwargs = kwargs or {}
        first = args[0]
        if operator.view and compat.tensors.is_composite(op):
            return op.decompose(*args, **kwargs)
        if operator.name == "copy_" and isinstance(first, Encoded) and first._has_form_of(args[1]):
            first.codes.copy_(args[1].codes)
            first.scales.copy_(args[1].scales)
            return first
        if any(isinstance(operator.bind(args, kwargs).get(name), Encoded) for name in operator.written):
            raise ShardingError(
                f"{operator.name} cannot write to a weight that is stored in fp8 or MXFP4. Assign to its .data, or "
                "load the model with a quantization_config that has dequantize=True."
            )
        if isinstance(first, Encoded) and (result := first._lazily(operator, args[1:], kwargs)) is not None:
            return result
        args, kwargs = compat.tensors.map_tensors(lambda t: t.decode() if isinstance(t, Encoded) else t, (args, kwargs))
        return op(*args, **kwargs)

    def _has_form_of(self, other: Any) -> bool:
        is_whole = self.numel() == self.codes.numel() * self.reading.format.values_in_byte
        if not (is_whole and isinstance(other, Encoded)):
            return False
        return (self.reading, self.shape, self.stride()) == (other.reading, other.shape, other.stride())

    def _lazily(self, operator: Any, others: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of a view or a cast without decoding, or None for any other call."""
        if operator.name == "_to_copy":
            dtype = kwargs.get("dtype") or self.dtype
            is_cast = dtype.is_floating_point and kwargs.get("device") in (None, self.device)
            if not is_cast or kwargs.get("memory_format") not in (None, torch.preserve_format):
                return None
            return self._with(self.reading._replace(casts=(*self.reading.casts, dtype)), self)
        has_symbols = any(isinstance(leaf, torch.SymInt | Tensor) for leaf in compat.tensors.flatten(others)[0])
        if not operator.view or has_symbols or operator.op is torch.ops.aten.view.dtype:
            return None
        with compat.tensors.without_modes():
            whole = torch.empty(self._stored_shape, dtype=self.dtype, device="meta")
            likes = operator.op(whole.as_strided(self.shape, self.stride(), self.reading.offset), *others, **kwargs)
        return replace(
            likes, lambda like: self._with(self.reading._replace(offset=like.storage_offset()), like), Tensor
        )

    def _with(self, reading: Reading, like: Tensor) -> Encoded:
        with torch.inference_mode(self.is_inference()):
            result = Encoded.of(self.codes, self.scales, reading, like.shape, like.stride())
        result.awaits_training = self.awaits_training
        return result

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return self.reading.format.shape_of(tuple(self.codes.shape))

    def decode(self, unsharded: Callable[[Any], Tensor] | None = None) -> Tensor:
        """Return the values as a plain tensor. A view of one expert decodes only that expert.

        `unsharded` reads a sharded part, in place of the usual gather.
        """
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        format = self.reading.format
        shape = self._stored_shape
        unit = format.rows_of_a_scale(len(shape))
        unit_size = unit * torch.Size(shape[1:]).numel()
        last = self.reading.offset + sum((size - 1) * step for size, step in zip(self.shape, self.stride()))
        units = range(self.reading.offset // unit_size, last // unit_size + 1)
        codes = _plain(self.codes, unsharded)
        scales = _plain(self.scales, unsharded)

        def piece(start: int, stop: int) -> Tensor:
            values = formats.decode(codes[start * unit : stop * unit], scales[start:stop], format)
            for dtype in self.reading.casts:
                values = values.to(dtype)
            return values

        step = max(_VALUES_AT_ONCE // unit_size, 1) if type(codes) is Tensor else len(units)
        if step >= len(units):
            values = piece(units.start, units.stop)
        else:
            values = codes.new_empty((len(units) * unit, *shape[1:]), dtype=self.dtype)
            for start in units[::step]:
                part = piece(start, min(start + step, units.stop))
                values[(start - units.start) * unit :][: len(part)] = part
        return values.contiguous().as_strided(self.shape, self.stride(), self.reading.offset - units.start * unit_size)

    # Becoming an ordinary parameter

    @compiler.disable
    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            replace_with_dense(self, self.decode())
            return self.requires_grad_()
        if isinstance(self, nn.Parameter):  # `nn.Parameter` also freezes the alias that it makes, and means nothing.
            self.awaits_training = False
        return self

    requires_grad = property(compat.tensors.engine_requires_grad, requires_grad_)  # type: ignore[assignment]

    @compiler.disable
    def _set_data(self, value: Tensor) -> None:
        if isinstance(value, Encoded) and value.codes is self.codes:
            value.awaits_training = self.awaits_training
            return compat.tensors.become(self, value._with(value.reading, value))
        is_trained = self.awaits_training
        replace_with_dense(self, value.decode() if isinstance(value, Encoded) else value.detach())
        self.requires_grad_(is_trained)

    data = property(compat.tensors.engine_data, _set_data)  # type: ignore[assignment]

    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc]
        """Support `weight.data += update`, as PEFT merges an adapter. Python then assigns the result to `.data`."""
        return self.add_(other) if isinstance(self, nn.Parameter) else self.decode().add_(other)

    # Leaving the model

    def full_tensor(self) -> Tensor:
        return self.decode()

    def tolist(self) -> Any:
        return self.decode().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        parts = (copy.deepcopy(part, memo) for part in (self.codes, self.scales))
        copied = Encoded.of(*parts, self.reading, self.shape, self.stride())  # type: ignore[call-arg,arg-type]
        copied.awaits_training = self.awaits_training
        return nn.Parameter(copied, requires_grad=False) if isinstance(self, nn.Parameter) else copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the decoded value, so that the file loads without zcompile."""
        value = self.decode().to("cpu", copy=True)
        return (nn.Parameter(value, False) if isinstance(self, nn.Parameter) else value).__reduce_ex__(protocol)

    @compiler.disable
    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"Encoded(size={tuple(self.shape)}, dtype={self.dtype}, format={self.reading.format})"


def _plain(part: Tensor, unsharded: Callable[[Any], Tensor] | None) -> Tensor:
    if not isinstance(part, ShardedTensor) or isinstance(part._source, Traced):
        return part
    with compat.tensors.plain_ops():
        return unsharded(part) if unsharded else read(part, for_compute=True)
