"""This module test-runs the model to find code outside attention that would be wrong on a slice.

A *trial* is the real call with three changes: attention does not mix tokens, random tensors are constant, and each
block gets copies of one token in place of its slice. Code that treats each token by itself then gives the same result
for every copy, whatever lies between the copies and however many there are. So there are three runs:

1. A few copies. If their results differ, a layer depends on a token's place.
2. A long slice, with NaN between the copies. If NaN spreads, a layer mixes tokens, even if its effect is still zero.
3. A long slice, with other values between the copies. That finds mixing which NaN does not survive, as in a comparison.

A layer that fails becomes a mixer (see `mixers.py`), and the trials start again. Other code that fails is refused.
Trials leave no trace, involve no other rank of the group, and call only those hooks that change a tensor.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.parallel.experts.layers import is_expert_layer
from zcompile.parallel.sequence import checks
from zcompile.parallel.sequence.attention import KEYWORD, is_attention
from zcompile.parallel.sequence.backbone import Pass, is_backbone
from zcompile.parallel.sequence.group import Group
from zcompile.parallel.sequence.mixers import is_mixer
from zcompile.parallel.sequence.slices import Slices
from zcompile.runtime.context import runtime_of
from zcompile.transforms import activations, float8
from zcompile.transforms.noise import ConstantNoise
from zcompile.transforms.selection import holds_experts
from zcompile.transforms.snapshot import Snapshot, replacing_hooks

_FEW_TOKENS = 33
_MANY_TOKENS = 1024
_ROUNDING_16 = 0.03
_ROUNDING_32 = 0.002  # The tolerances are fractions of a tensor's largest value.
_MOST_TRIALS = 16  # A model that sets its flags at random must not be tried in every step.
_MIXES = "mixes tokens outside attention"
_DEPENDS_ON_PLACE = "depends on a token's place among the others"


class _Between(enum.Enum):
    """This enum says what a trial puts between the copies of its token."""

    NOTHING = enum.auto()
    NAN = enum.auto()
    NOISE = enum.auto()


class _Ended(BaseException):
    """This exception ends a trial where the slices end.

    It is not an `Exception`, so that no error handler catches it.
    """


class Trials:
    """This class records the states in which the outermost model has passed its trials."""

    def __init__(self) -> None:
        self._passed: set[int] = set()

    def __reduce__(self) -> Any:
        """Pickle nothing, because a pickled model does not split sequences."""
        return tuple, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Trials:
        return Trials()

    def require_passed(self, model: nn.Module, group: Group, splits_head: bool, run: Callable[[Pass], Any]) -> None:
        """Run the trials and raise if one fails, unless the model has already passed them in its current state.

        `run` calls the model with the `Pass` that it is given. No trials run on the meta device, or once the model has
        passed in `_MOST_TRIALS` states.
        """
        if group.model.comm.device.type == "meta" or len(self._passed) == _MOST_TRIALS:
            return
        while True:
            try:
                return self._try(model, group, splits_head, run)
            except checks.WrongOnSliceError as error:
                backbones = filter(is_backbone, model.modules())
                if not any(part._sequence_backbone.add_mixer_around(part, error.module) for part in backbones):
                    raise

    def _try(self, model: nn.Module, group: Group, splits_head: bool, run: Callable[[Pass], Any]) -> None:
        tables = compat.modules.module_tables(model)
        state = hash((_steering(model, tables), splits_head, torch.is_grad_enabled()))
        if state in self._passed:
            return
        first: dict[str, Tensor] = {}
        buffers: dict[str, Tensor] = {}
        for between in _Between:
            trial = _Trial(group, between, first)
            with _leaving_no_trace(model, group, tables):
                with contextlib.suppress(_Ended):
                    run(trial)
                if trial.overflowed:
                    return
                _require_same_buffers(model, buffers)
        self._passed.add(state)


def _steering(model: nn.Module, tables: compat.modules.ModuleTables) -> tuple[Any, ...]:
    """Return what decides which code runs: the modules, their public flags and names, and hooks that change tensors."""
    modules = [(id(module), type(module)) for module in model.modules()]
    flags = [
        value
        for table in tables.state
        for name, value in table.items()
        if type(value) in (bool, str) and name[0] != "_"
    ]
    hooks = [id(hook) for table in tables.hooks for hook in table.values() if _changes_tensors(hook)]
    return (*modules, *flags, *hooks)


def _changes_tensors(hook: Any) -> bool:
    return getattr(hook, "has_changed_a_tensor", False)


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module, group: Group, tables: compat.modules.ModuleTables) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(replacing_hooks(tables, lambda hook: hook if _changes_tensors(hook) else _nothing))
        stack.enter_context(Snapshot(tables, group.model.comm.device).restored())
        stack.enter_context(runtime_of(group.model).recorder.repeating())
        if compat.autograd.allows_saved_tensors_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_nothing, _refuse_backward))
        else:
            stack.enter_context(torch.no_grad())
        # Make each module run eagerly and without recomputation. The snapshot undoes these changes afterwards.
        for module in model.modules():
            compat.modules.replace_call(module, None)
            if vars(module).get("gradient_checkpointing") is True:
                vars(module)["gradient_checkpointing"] = False
            stack.enter_context(activations.unmanaged(module))
        float8.compute_unrounded(model)
        yield


def _require_same_buffers(model: nn.Module, first: dict[str, Tensor]) -> None:
    """Raise if the buffers differ from `first`, which records the buffers as the first run left them.

    Each run works on its own copies of the buffers, so a later run cannot change the tensors in `first`.
    """
    for name, value in model.named_buffers():
        known = first.setdefault(name, value)
        if known.shape != value.shape or not ((known == value) | ((known != known) & (value != value))).all():
            owner, _, key = name.rpartition(".")
            checks.refuse(owner, model.get_submodule(owner), f"keeps a statistic of its tokens in the buffer {key}")


class _Copies(Slices):
    """These slices are all copies of the first token, and need no collective."""

    def __init__(self, group: Group) -> None:
        super().__init__(group, 0)
        self.key = None
        self.length = _FEW_TOKENS

    def places(self, tokens: int) -> Tensor:
        return torch.zeros(self.length, dtype=torch.long, device=self.group.model.comm.device)

    def join(self, part: Tensor, tokens: int, what: str, dim: int = 1) -> Tensor:
        return part.detach().narrow(dim, 0, 1).repeat_interleave(tokens, dim)


class _Trial(Pass):
    """A `_Trial` is one test run.

    The first run records its token's values in `first`, and later runs compare with them.
    """

    def __init__(self, group: Group, between: _Between, first: dict[str, Tensor]) -> None:
        self._copies = _Copies(group)
        super().__init__(self._copies)
        self._between = between
        self._first = first
        self._input: Tensor | None = None  # This is the input of the code that is now running.
        self._culprits: list[tuple[str, nn.Module, Tensor]] = []
        self._stages = 0
        self.overflowed = False

    def begin_slices(self, batch: int, tokens: int, backbone: nn.Module) -> None:
        self._choose_length(batch, tokens)
        device = self.slices.group.model.comm.device
        generator = torch.Generator().manual_seed(0)
        drawn = torch.rand(self._copies.length, generator=generator, device="cpu") < 0.5
        drawn[0] = True
        self._gains = 2 * torch.randn(self._copies.length, 1, generator=generator, device="cpu")
        self._is_copy = (drawn | (self._between is _Between.NOTHING)).to(device)
        is_narrow = compat.tensors.autocast_dtype(device) or any(param.itemsize < 4 for param in backbone.parameters())
        self._rounding = _ROUNDING_16 if is_narrow else _ROUNDING_32
        self._while_sliced.enter_context(ConstantNoise())
        unwatched = {part for module in backbone.modules() if is_mixer(module) for part in module.modules()}
        for layer in filter(is_expert_layer, backbone.modules()):  # A hook inside one would have its experts gathered.
            unwatched |= set(layer.modules()) - {layer}
        for name, module in backbone.named_modules():
            if module in unwatched:
                continue
            hook = module.register_forward_hook(functools.partial(self._watch, name), with_kwargs=True)
            self._while_sliced.callback(hook.remove)
            hook = module.register_forward_pre_hook(functools.partial(self._note_entry, name))
            self._while_sliced.callback(hook.remove)

    def _choose_length(self, batch: int, tokens: int) -> None:
        if self._between is not _Between.NOTHING:
            share = -(-tokens // self.slices.group.size)
            self._copies.length = max(share, _MANY_TOKENS // batch, 2 * _FEW_TOKENS)

    def _with_sliced_images(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Mark no copy of the token as part of an image."""
        mask = kwargs.get("visual_pos_masks")
        if mask is None:
            return kwargs
        self._choose_length(*mask.shape)
        return super()._with_sliced_images(kwargs | {"visual_pos_masks": torch.zeros_like(mask)})

    def end_slices(self, at_loss: bool) -> None:
        super().end_slices(at_loss)
        if at_loss or not self.splits_head:
            raise _Ended

    def enter(self, hidden: Tensor) -> Tensor:
        """Return fresh copies of the token, so that rounding does not add up from one block to the next."""
        self._stages += 1
        token = self._first.setdefault(f"{self._stages} input", hidden.detach()[:, :1].clone())
        if not token.isfinite().all():  # Float16 has overflowed, so this call can show nothing.
            self.overflowed = True
            raise _Ended
        fresh = token.repeat(1, self._copies.length, 1)
        if self._between is _Between.NAN:
            fresh[:, ~self._is_copy] = torch.nan
        elif self._between is _Between.NOISE:
            fresh = torch.where(self._is_copy[:, None], fresh, fresh.roll(1, 2) * self._gains.to(fresh))
        self._culprits.clear()
        self._input = fresh.requires_grad_()
        return fresh.clone()

    def _note_entry(self, name: str, module: nn.Module, args: Any) -> None:
        self.running.append((name, module))

    def _watch(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Record whether a layer's results differ between the copies, so that an error for its block can name it."""
        if self.running and self.running[-1][1] is module:
            self.running.pop()
        if is_attention(module) and KEYWORD not in kwargs:
            checks.refuse(name, module, "is not given its block's keyword arguments")
        value = output[0] if isinstance(output, tuple) else output
        if self._is_by_token(value):
            self._culprits.append((name, module, self._is_uneven(value)))

    def inspect(self, name: str, module: nn.Module, value: Any) -> None:
        if not self._is_by_token(value):
            return
        self._stages += 1
        token = value.detach()[:, :1]
        expected = self._first.setdefault(f"{self._stages} result", token.clone())
        if not expected.isfinite().all():
            self.overflowed = True
            raise _Ended
        if self._is_uneven(value):
            culprits = ((name, module) for name, module, is_uneven in self._culprits if is_uneven)
            mixes = self._between is _Between.NOISE or not value[:, self._is_copy].isfinite().all()
            checks.refuse(*next(culprits, (name, module)), _MIXES if mixes else _DEPENDS_ON_PLACE)
        # In 16 bits, rounding varies with the slice's length, which can send a token to a different expert.
        is_routed = self._rounding == _ROUNDING_16 and any(holds_experts(*pair) for pair in module.named_modules())
        if not is_routed and (token - expected).abs().max() > self._rounding * expected.abs().max():
            checks.refuse(name, module, "depends on the other tokens, or on their number")
        if self._between is _Between.NOTHING and _has_scalar_between(value, self._input):
            checks.refuse(name, module, "adds a loss over its tokens to the backward pass")
        self._culprits.clear()

    def _is_by_token(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim == 3 and value.shape[1] == self._copies.length

    def _is_uneven(self, value: Tensor) -> Tensor:
        with compat.tensors.plain_ops():
            highest, lowest = (reduce(value[:, self._is_copy], 1) for reduce in (torch.amax, torch.amin))
            return ~((highest.float() - lowest).max() <= self._rounding * highest.abs().max())


def _has_scalar_between(output: Tensor, source: Tensor | None) -> bool:
    """Say whether a gradient would flow from `output` to `source` through a scalar, as a balancing loss's can."""
    pending: list[tuple[Any, bool]] = [(output.grad_fn, False)]
    seen = set()
    while pending:
        node, after_scalar = state = pending.pop()
        if node is None or state in seen:
            continue
        seen.add(state)
        if after_scalar and getattr(node, "variable", None) is source:
            return source is not None
        pending += [(edge, after_scalar or compat.autograd.makes_a_scalar(node)) for edge, _ in node.next_functions]
    return False


def _nothing(*args: Any) -> None:
    """Do nothing. This stands in for a user's hook, and is the pack hook that discards what autograd saves."""


def _refuse_backward(_: None) -> Tensor:
    raise ShardingError(
        "With sequence_parallel, the loss uses a tensor that a block has left behind, as in a global list. It would "
        "cover only one rank's slice of the tokens. Take such values from the model's output."
    )
