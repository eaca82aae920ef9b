"""This module decides whether an access to `.grad` starts the gradient sync, or exposes the rank-local gradient.

Under DDP, `.grad` is rank-local during a backward pass and after a pass under `no_sync`. Otherwise it is the average.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from zcompile import compat
from zcompile.control.agreement import Agreement
from zcompile.control.write_phase import WritePhases
from zcompile.errors import ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.runtime.grad_state import Average, GradTable, Local
from zcompile.runtime.gradients import aliases
from zcompile.runtime.gradients.buckets import GradBuckets
from zcompile.runtime.gradients.partial import WAY_OUT, PartialGradient
from zcompile.runtime.gradients.sync import GradSync
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.state import Shard, ShardedParam
from zcompile.runtime.unshard import Unsharder

_OF_EXPERTS = ' An expert has a rank-local gradient only with experts="gather".'
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
# The frames between the code that reads a `.grad` and this file are in these folders.
_ON_THE_WAY = (
    f"{_TORCH}_dynamo",
    *(f"{Path(__file__).parents[2] / folder}{os.sep}" for folder in ("compat", "runtime", "tensor", "parallel")),
)


@dataclass(eq=False)
class GradAccess:
    _agreement: Agreement
    _phases: WritePhases
    _buckets: GradBuckets
    _sync: GradSync
    _unsharder: Unsharder
    _recorder: Recorder
    _table: GradTable

    def get(self, weight: ShardedParam, trainable: bool, latest: Tensor | None) -> Tensor | None:
        """Return the weight's `.grad`. `latest` is a gradient that autograd still holds, as it does during a hook."""
        if latest is not None:
            self._add_earlier_passes(weight, latest)
            return self._hand_out(weight, latest)
        if trainable and self._expose(weight):
            return self._hand_out(weight, weight.grad_state.local_grad)
        self._sync_before_access(weight, trainable)
        return weight.grad_tensor

    def set(self, weight: ShardedParam, trainable: bool, value: Tensor | None, latest: Tensor | None) -> bool:
        """Assign the weight's `.grad`. Return False if the caller must still store `value` in place of the average."""
        if latest is not None:
            self._add_earlier_passes(weight, latest)  # The new value also replaces the earlier passes' gradients.
            if value is not latest:
                aliases.release(weight)
            return True
        has_current_average = weight.grad_state.average is not Average.NONE and not self._table.dirty
        if value is None and has_current_average and not compat.autograd.in_backward():  # This is `zero_grad`'s case.
            self._table.loop.last = weight.id
        elif trainable and (value is not None or self._can_clear_alone(weight)) and self._expose(weight):
            self._assign_rank_local(weight, value)
            return True
        else:
            self._sync_before_access(weight, trainable, assigning=True)
        if value is None and weight.grad is not None:
            self._agreement.cleared.append(weight.grad.id)
            weight.set_average(None)
        return value is None or value is weight.grad_tensor

    # The average

    def _sync_before_access(self, weight: ShardedParam, trainable: bool, assigning: bool = False) -> None:
        """Sync gradients if this rank has computed new gradients, or if its peers may have.

        A rank that ran no backward pass cannot tell whether its peers did. So it asks for a sync if it finds no average
        at the start of a gradient loop. Peers that ran no backward pass either ask at the same point.

        A *gradient loop* is one line of code that visits the weights of one model in rising order of id. Only the
        loop's first read asks.
        """
        table = self._table
        state = weight.grad_state
        if not trainable and weight.grad is None and weight.id not in table.pending:
            return
        is_rising = weight.id > table.loop.last or (assigning and weight.id == table.loop.last)
        table.loop.last = weight.id
        may_be_missing = table.dirty or state.cleared_at == table.sync_id or not state.model.averages
        # A loop that clears the model's last average may go on to unused parameters, so its line is noted too.
        if not may_be_missing and state.model.averages > 1:
            return
        line = compat.frames.first_place_outside(_ON_THE_WAY) or ("", 0)
        is_same_loop = is_rising and (assigning or table.loop.place == (id(weight.model), line))
        table.loop.place = (id(weight.model), line)
        if not may_be_missing or (not table.dirty and (is_same_loop or self._phases.current)):
            return
        # A logger's thread must not take over training just by reading. But torch reads gradients only to change them,
        # and clipping would silently do nothing to gradients that have not arrived.
        if self._phases.is_non_training_thread and not (assigning or line[0].startswith(_TORCH)):
            table.loop.peeked = (table.sync_id, weight.name) if table.dirty else None
        else:
            self._sync.sync(f"reading or clearing the gradient of {weight.name}")

    def before_use(self, shard: Shard, needs_values: bool) -> None:
        """Complete a `.grad` that the user read before the last backward pass, since an operator is about to use it.

        If the operator `needs_values`, raise when the gradient should still be rank-local but has been averaged.
        """
        weight = shard.gradient_of() if shard.gradient_of else None
        if not weight or weight.grad is not shard or self._phases.off_training_thread:
            return
        if self._table.dirty:
            self._sync.sync(f"using {shard.name}")
        if needs_values and weight.grad_state.average is Average.EARLY and not self._phases.current:
            exchanges = weight.model.options.experts == "exchange"
            raise ShardingError(
                f"After a backward pass under no_sync, {shard.name} should be rank-local, but it has been averaged "
                f"already, for lack of memory or by another model's step. {WAY_OUT}{_OF_EXPERTS * exchanges}"
            )

    def after_step(self, weights: list[ShardedParam]) -> None:
        self._table.loop.last = math.inf
        for weight in weights if self._table.early else ():
            weight.grad_state.accept_average()
        for grads in {weight.model.grads for weight in weights}:
            grads.defers_all = grads.defers_all and grads.was_read

    # The rank-local gradient

    def _expose(self, weight: ShardedParam) -> bool:
        """Expose the rank-local gradient if DDP would show it now, and return whether it is exposed."""
        state = weight.grad_state
        backward = compat.autograd.backward_id()
        if backward is None and not (self._table.dirty and state.model in self._table.unsynced):
            return False
        if self._phases.current or self._phases.is_non_training_thread:
            return False
        if state.is_exposed:
            weight.comm.compute.run(self._buckets.defer_bucketed, weight)
            return True
        if backward is not None and state.synced_in == backward:  # An optimizer in a hook has taken the average.
            return False
        with compat.tensors.plain_ops():
            is_complete = self._complete_earlier_passes(weight, backward)
            if is_complete or backward is not None:
                weight.comm.compute.run(self._build_exposed, weight, is_complete)
        return state.is_exposed

    @uninterrupted
    def _complete_earlier_passes(self, weight: ShardedParam, backward: int | None) -> bool:
        """Add what this rank sent in earlier passes to the average. Return whether the average then matches DDP's."""
        state = weight.grad_state
        state.model.was_read |= bool(state.model.no_sync or state.model in self._table.unsynced)
        if not state.sent:
            return state.average is not Average.EARLY
        if state.sent_unsynced or (backward is not None and state.sent_in == backward):
            return False
        # DDP defines no result if the ranks run different numbers of passes, so only ranks in lockstep sync here.
        what = f"reading the gradient of {weight.name} in mid-accumulation"
        if lockstep := self._agreement.try_agree("earlier passes", what, training=True).lockstep:
            self._sync.sync(what, flush=False)
        return lockstep

    def _build_exposed(self, weight: ShardedParam, is_complete: bool) -> None:
        state = weight.grad_state
        average = None
        self._buckets.defer_bucketed(weight)
        if (shard := weight.grad) and state.average is not Average.NONE and is_complete:
            average = self._unsharder.copy(shard, shard.local.dtype)
            state.defer(average.clone(), weight.grad_dtype)
        elif shard and state.local_grad is None:
            zeros = torch.zeros(shard.layout.shape, dtype=shard.local.dtype, device=shard.comm.device)
            state.defer(zeros, weight.grad_dtype)
        state.expose(average, is_complete)
        if not weight.defer_reduce:  # The plan has not allowed for this memory.
            self._recorder.track(state.local_grad)

    def _hand_out(self, weight: ShardedParam, grad: Tensor | None) -> Tensor | None:
        if grad is not None and weight.grad_state.local is Local.PARTIAL:
            return PartialGradient.of(grad, weight.name)
        if grad is not None and grad.layout == torch.strided and not compat.tensors.is_view(grad):
            aliases.note(weight, grad)
            self._sync.aliased[weight] = None
        return grad

    def _add_earlier_passes(self, weight: ShardedParam, latest: Tensor) -> None:
        """Inside a post-accumulate hook, make the gradient that autograd holds the sum of all passes, as in DDP."""
        if not compat.autograd.in_backward():
            return
        weight.showing_local_gradient = True
        if self._expose(weight) and (earlier := weight.grad_state.replace_local_grad(None)) is not None:
            with compat.tensors.plain_ops():
                earlier = earlier.to_sparse(latest.sparse_dim()) if latest.is_sparse else earlier
                # The sum is about to be multiplied by this pass's factor. The earlier gradients are already scaled, so
                # divide them by that factor first.
                latest.add_(earlier, alpha=1 / weight.model.grads.factor_of_pass())
            weight.comm.compute.join()

    def _can_clear_alone(self, weight: ShardedParam) -> bool:
        """Say whether dropping the gradient concerns this rank alone, because no other rank holds any of it."""
        state = weight.grad_state
        is_only_here = weight.grad is None and not state.sent
        is_rank_local = state.model.no_sync or state.model.defers_all or state.is_exposed
        return compat.autograd.in_backward() or (is_only_here and bool(is_rank_local))

    def _assign_rank_local(self, weight: ShardedParam, value: Tensor | None) -> None:
        if weight.grad_state.replace_local_grad(None) is not value:
            aliases.release(weight)
        if value is not None:
            with compat.tensors.plain_ops():
                weight.grad_state.defer(plain_gradient(value), weight.grad_dtype)


def plain_gradient(grad: Tensor) -> Tensor:
    """Return `grad` as a dense tensor that is not sharded."""
    if type(grad) is Tensor and grad.layout is torch.strided:
        return grad
    return grad.full_tensor() if hasattr(grad, "full_tensor") else grad.detach().to_dense()
