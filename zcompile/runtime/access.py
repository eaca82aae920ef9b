"""What reading or clearing a `.grad` sets off: nothing, the fence, or a look at this rank's own gradient.

Under DDP `.grad` is the rank's own during a backward pass and after one under `no_sync`, and otherwise the average.
"""

from __future__ import annotations

import math
import os
import weakref
from pathlib import Path

import torch
from torch import Tensor

from zcompile import compat
from zcompile.control.agreement import Agreement
from zcompile.control.write_phase import WritePhases
from zcompile.errors import ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.runtime.partial import WAY_OUT, PartialGradient
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.reducer import GradReducer
from zcompile.runtime.state import GradAccess, Shard, ShardedParam
from zcompile.runtime.unshard import Unsharder

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_ON_THE_WAY = (
    f"{_TORCH}_dynamo",
    *(f"{Path(__file__).parents[1] / folder}{os.sep}" for folder in ("compat", "runtime", "tensor", "parallel")),
)


class GradGate:
    def __init__(
        self, agreement: Agreement, phases: WritePhases, reducer: GradReducer, unsharder: Unsharder,
        recorder: Recorder, access: GradAccess,
    ) -> None:  # fmt: skip
        self._agreement, self._phases, self._reducer, self._unsharder = agreement, phases, reducer, unsharder
        self._recorder, self._access, self._loop = recorder, access, access.loop

    def get(self, weight: ShardedParam, trainable: bool, latest: Tensor | None) -> Tensor | None:
        if latest is not None:
            if compat.autograd.backward_id() is not None:
                self._add_earlier_passes(weight, latest)
            return self._shown(weight, latest)
        if trainable and self.is_rank_local(weight):
            return self._shown(weight, self._reducer.held.grads.get(weight))
        self.before_access(weight, trainable)
        if weight.grad is not None and weight.grad_tensor is None:
            with compat.tensors.plain_ops():
                weight.grad_tensor = self._reducer.wrap(weight.grad)
        return weight.grad_tensor

    def _shown(self, weight: ShardedParam, own: Tensor | None) -> Tensor | None:
        held = self._reducer.held
        if own is None:
            return None
        if weight in held.shown and weight in held.partial:
            return PartialGradient.of(own, weight.name)
        held.note_kept(weight, own)
        return own

    def _add_earlier_passes(self, weight: ShardedParam, latest: Tensor) -> None:
        weight.showing_local_gradient = True
        if self.is_rank_local(weight) and (earlier := self._reducer.held.grads.pop(weight, None)) is not None:
            with compat.tensors.plain_ops():
                earlier = earlier.to_sparse(latest.sparse_dim()) if latest.is_sparse else earlier
                latest.add_(earlier, alpha=1 / weight.model.factor_of_pass())
            weight.comm.compute.join()

    def set(self, weight: ShardedParam, trainable: bool, value: Tensor | None, latest: Tensor | None) -> bool:
        reducer, in_backward = self._reducer, compat.autograd.backward_id() is not None
        if latest is not None:
            if in_backward:
                self._add_earlier_passes(weight, latest)
            if value is not latest:
                reducer.held.release(weight)
            return True
        if value is None and weight.live and not reducer.dirty and not in_backward:
            self._loop.last = weight.id
        else:
            nowhere_else = weight.grad is None and weight.id not in reducer.computed
            alone = in_backward or (
                nowhere_else and (weight.model.no_sync or weight.model.keeps_local or weight in reducer.held.shown)
            )
            if trainable and (value is not None or alone) and self.is_rank_local(weight):
                with compat.tensors.plain_ops():
                    self.assign_rank_local(weight, value if value is None else plain_gradient(value))
                return True
            self.before_access(weight, trainable, clearing=True)
        if value is None and weight.grad is not None:
            self._agreement.cleared.append(weight.grad.id)
            self.set_average(weight, None)
        return value is None or value is weight.grad_tensor

    def set_average(self, weight: ShardedParam, shard: Shard | None) -> None:
        weight.grad, weight.grad_tensor = shard, None
        self._reducer.set_live(weight, shard is not None)
        if shard is not None:
            shard.gradient_of = weakref.ref(weight)

    # The average

    def before_access(self, weight: ShardedParam, trainable: bool, clearing: bool = False) -> None:
        """Called before the averaged `.grad` is read or assigned.

        A rank that ran no backward pass cannot tell whether its peers did. So if it finds no gradient where a
        *sweep* over the parameters starts, it asks; peers that ran none either are asking the same. A sweep is one
        line of code going up through the ids of one model.
        """
        reducer, loop = self._reducer, self._loop
        if not trainable and weight.grad is None and not reducer.has_sent(weight):
            return
        rising = weight.id > loop.last or (clearing and weight.id == loop.last)
        loop.last = weight.id
        place = (id(weight.model), compat.frames.first_place_outside(_ON_THE_WAY))
        known, loop.place = loop.place, place
        if not (reducer.dirty or weight.cleared_at == reducer.sync_id or not weight.model.live_gradients):
            return
        if not reducer.dirty and (self._phases.current or (rising and (clearing or known == place))):
            return
        if self._phases.is_non_training_thread and not (clearing or (place[1] or ("",))[0].startswith(_TORCH)):
            loop.peeked = (reducer.sync_id, weight.name) if reducer.dirty else None
            return
        reducer.sync_grads(f"reading or clearing the gradient of {weight.name}")

    def before_use(self, shard: Shard, looks: bool = True) -> None:
        """A `.grad` that was read before the last backward pass must include it too.

        One that should be this rank's own, and is not, serves only where that makes no difference: unless it `looks`.
        """
        reducer = self._reducer
        weight = shard.gradient_of() if shard.gradient_of and (reducer.dirty or reducer.averaged_early) else None
        if not weight or weight.grad is not shard or self._phases.off_training_thread:
            return
        if reducer.dirty:
            reducer.sync_grads(f"using {shard.name}")
        if looks and weight.id in reducer.averaged_early and not self._phases.current:
            raise ShardingError(
                f"After a backward pass under no_sync, {shard.name} should be this rank's own, but it has been "
                f"averaged already, for lack of memory or by another model's step. {WAY_OUT}"
            )

    def after_step(self, weights: list[ShardedParam]) -> None:
        self._loop.last = math.inf
        if self._reducer.averaged_early:
            self._reducer.averaged_early.difference_update(weight.id for weight in weights)
        for model in {weight.model for weight in weights}:
            model.keeps_local = model.keeps_local and model.reads_local

    # This rank's own

    def is_rank_local(self, weight: ShardedParam) -> bool:
        """Whether `.grad` is now this rank's own gradient. If so, it is held and shown."""
        reducer, backward = self._reducer, compat.autograd.backward_id()
        if backward is None and not (reducer.dirty and reducer.is_unsynced(weight.model)):
            return False
        if self._phases.current or self._phases.is_non_training_thread:
            return False
        if weight in reducer.held.shown:
            weight.comm.compute.run(reducer.hold_waiting, weight)
            return True
        if backward is not None and weight.synced_in == backward:  # an optimizer in its hook has taken the average
            return False
        with compat.tensors.plain_ops():
            complete = self._complete_earlier_passes(weight, backward)
            if not complete and backward is None:
                return False
            weight.comm.compute.run(self._show, weight, complete)
        return True

    @uninterrupted
    def _complete_earlier_passes(self, weight: ShardedParam, backward: int | None) -> bool:
        """Whether all that this rank has sent of the gradient is in the average, as it would be under DDP."""
        reducer = self._reducer
        weight.model.reads_local |= bool(weight.model.no_sync or reducer.is_unsynced(weight.model))
        if (sent := reducer.computed.get(weight.id)) is None:
            return weight.id not in reducer.averaged_early
        if sent.unsynced or (backward is not None and sent.backward == backward):
            return False
        # DDP has no result for ranks that run different numbers of passes, so only equal ones need to meet here.
        what = f"reading the gradient of {weight.name} in mid-accumulation"
        if not self._agreement.try_agree("earlier passes", what, training=True).lockstep:
            return False
        reducer.sync_grads(what, everything=False)
        return True

    def _show(self, weight: ShardedParam, with_average: bool) -> None:
        reducer, shard, average = self._reducer, weight.grad, None
        reducer.hold_waiting(weight)
        if shard and weight.live and with_average:
            average = self._unsharder.copy(shard, shard.local.dtype)
            reducer.hold(weight, average.clone())
        elif shard and weight not in reducer.held.grads:
            reducer.hold(weight, torch.zeros(shard.layout.shape, dtype=shard.local.dtype, device=shard.comm.device))
        reducer.held.shown[weight] = average
        (reducer.held.partial.discard if with_average else reducer.held.partial.add)(weight)
        if not weight.defer_reduce:  # so the plan does not allow for it
            self._recorder.track(reducer.held.grads.get(weight))

    def assign_rank_local(self, weight: ShardedParam, value: Tensor | None) -> None:
        if self._reducer.held.grads.pop(weight, None) is not value:
            self._reducer.held.release(weight)
        if value is not None:
            self._reducer.hold(weight, value)


def plain_gradient(grad: Tensor) -> Tensor:
    if type(grad) is Tensor and not grad.is_sparse:
        return grad
    return grad.full_tensor() if hasattr(grad, "full_tensor") else grad.detach().to_dense()
