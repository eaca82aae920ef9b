"""This module keeps a rank within its memory budget.

It makes a plan after a step, from the recorder's trace of that step. If a later step needs more memory than the plan
allows, the rank *falls back*: it drops the plan, and uses the least memory that its ZeRO stage permits.

*Unseen* memory is what the device holds and the trace lacks, such as another model or a library's workspace.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import psutil
import torch

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.streams import Memory
from zcompile.control.agreement import Agreement
from zcompile.control.ballots import Votes
from zcompile.errors import BudgetError
from zcompile.planning.activations import with_activations
from zcompile.planning.choose import MARGIN, choose, floor, smallest_budget
from zcompile.planning.simulate import Simulation
from zcompile.planning.trace import Activations, BlockCall, Decisions, Event, ReshardPolicy, Trace, least, signature
from zcompile.runtime.grad_state import Average
from zcompile.runtime.gradients.buckets import GradBuckets
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.registry import ShardRegistry
from zcompile.runtime.state import ModelState, PrefetchDepth, Shard, ShardedParam
from zcompile.sizes import format_bytes
from zcompile.stopping import signals

_DEVICE_SHARE = 0.9  # "auto" takes this share of the device's memory, since the allocator loses some to fragmentation.
_SPARE_SHARE = 1 / 16  # This share of a budget may go to unsharded tensors that no plan allows for.
# Unseen memory that grows by less than this share of a budget, as a list of losses does, needs no new plan.
_DRIFT_SHARE = 1 / 400
_DEPTH_BITS = 32
# Checkpoints store a block's mode as its index in this tuple.
_STORED_MODES = (Activations.OFFLOAD, Activations.RECOMPUTE, Activations.KEEP, Activations.SELECTIVE)
_DOUBTFUL = Votes.of(any={"doubts plan": True})


class Budget:
    def __init__(
        self, comm: Communicator, agreement: Agreement, registry: ShardRegistry, recorder: Recorder,
        buckets: GradBuckets, depth: PrefetchDepth,
    ) -> None:  # fmt: skip
        self._comm = comm
        self._agreement = agreement
        self._registry = registry
        self._params = registry.params
        self._recorder = recorder
        self._buckets = buckets
        self._depth = depth
        self.limit: int | None = None  # The last plan was made for this many bytes.
        self._sync_id = 0
        # The plan allows for at most this much memory, in the forward and in the backward pass.
        self._expected: dict[bool, float] | None = None
        # If the planned step did not accumulate gradients, a forward pass that follows a backward pass needs this many
        # more bytes, for the gradients.
        self._accumulation = 0
        self._planned = self._previous = 0  # These are the signatures of the planned step and of the last step.
        self._unseen = self._planned_unseen = self._device_peak = 0
        # For each planned event, this has the event's weights and the most memory that the event may use.
        self._ceilings: list[tuple[tuple[int, ...], float]] = []
        self._stepped: set[int] = set()  # These weights have been updated, while other optimizers have yet to step.
        self._awaits_optimizers = True
        self._stale = False
        self._activations: dict[int, Activations] = {}
        # For each block, this is the size in bytes of the largest input that the plan has room for.
        self._longest: dict[int, int] = {}
        self.step_votes = _DOUBTFUL  # All ranks' `votes_for_step` are merged here as an optimizer's step begins.

    def note_start(self) -> None:
        """Note the device's peak so far, so that memory used before sharding is not attributed to a step."""
        if memory := self._comm.streams.memory():
            self._device_peak = memory.peak

    @contextlib.contextmanager
    def lending_the_device(self) -> Iterator[None]:
        """Ignore the device's peak memory inside this block, where another program uses the device.

        Memory that the program leaves allocated counts as unseen.
        """
        before = self._comm.streams.memory()
        yield
        if before and (after := self._comm.streams.memory()):
            self._device_peak = after.peak
            left = after.allocated - before.allocated
            if left > (self.limit or 0) * (MARGIN - 1) / 2 or after.capacity * MARGIN < before.capacity:
                self._fall_back_alone()
            self._unseen = max(0, self._unseen + left)

    def limit_for(self, models: Iterable[ModelState]) -> int | None:
        budgets = {model.budget for model in models} - {"min"}
        memory = self._comm.streams.memory() if "auto" in budgets else None
        limits = [budget for budget in budgets if isinstance(budget, int)]
        return min([*limits, *([int(memory.capacity * _DEVICE_SHARE)] if memory else [])], default=None)

    def has_spare(self, model: ModelState, nbytes: int) -> bool:
        """Say whether the rank may hold `nbytes` beyond its plan, for code that needs unsharded tensors."""
        limit = self.limit_for([model])
        if limit is None and model.options.memory_budget == "auto":
            limit = psutil.virtual_memory().total // self._comm.topology.per_host
        return nbytes <= (limit or 0) * _SPARE_SHARE

    def decisions(self) -> Decisions:
        weights = list(self._params.values())
        reshard = {w.id: w.reshard for w in weights}
        deferred = {w.id for w in weights if w.defer_reduce}
        return Decisions(self._depth.buckets, reshard, deferred, self._activations)

    def snapshot(self) -> dict[str, Any] | None:
        """Return the plan for a checkpoint.

        The plan determines the order in which gradients are added up, so an exact resume needs it.
        """
        if self._expected is None:
            return None
        watched = [self._expected[False], self._expected[True], self._accumulation, self._planned]
        return {
            "for": self._purpose(),
            "limit": self.limit,
            "bits": hex(_as_bits(self.decisions())),
            "watched": watched,
            "blocks": [
                [block, _STORED_MODES.index(mode), self._longest[block]] for block, mode in self._activations.items()
            ],
        }

    def restore(self, snapshot: dict[str, Any] | None) -> None:
        """Restore a plan, on all ranks together. A plan for other models or options, or for more memory, is ignored."""
        limit = self.limit_for({weight.model for weight in self._params.values()})
        unsuited = snapshot is None or snapshot["for"] != self._purpose() or (limit or 0) * MARGIN < snapshot["limit"]
        if not self._agreement.any_rank(unsuited, "plan", "restoring the plan") and snapshot:
            decisions = _from_bits(int(snapshot["bits"], 16), self._params)
            blocks = snapshot.get("blocks", ())
            decisions.activations = {block: _STORED_MODES[mode] for block, mode, _ in blocks}
            self._longest = {block: nbytes for block, _, nbytes in blocks}
            self._apply(decisions)
            forward, backward, self._accumulation, self._planned = snapshot["watched"]
            self.limit = snapshot["limit"]
            self._expected = {False: forward, True: backward}

    def _purpose(self) -> str:
        """Return a hash of the weights and options that a plan is valid for."""
        weights = [
            (w.id, w.shard.layout.numel * w.usual_wire_dtype.itemsize, w.model.budget, w.model.options.stage)
            for w in self._params.values()
        ]
        # The prefetch depth counts buckets, so a depth for small buckets does not suit buckets as large as blocks.
        purpose = f"{weights}{' in blocks' * self._comm.dp_group.launches}"
        options = {(w.model.options.activations, w.model.options.sequence_parallel) for w in self._params.values()}
        purpose += "".join(map(str, sorted(options - {("keep", 1)})))
        return hashlib.sha256(purpose.encode()).hexdigest()[:16]

    # During a step

    def expect(self, index: int, used: tuple[int, ...], backward: bool, memory: int) -> None:
        """Fall back for the rest of the step if event number `index` needs more `memory` than the plan allows."""
        if self._expected is None:
            return
        weights, ceiling = self._ceilings[index] if index < len(self._ceilings) else ((), math.inf)
        crowded = weights == used and memory > ceiling
        if not backward and self._registry.grads.dirty:
            memory += self._accumulation
        if crowded or memory > self._expected[backward]:
            self._fall_back_alone()

    def activations_for(self, call: BlockCall) -> Activations:
        """Return what a block does with its activations. Fall back if its input is larger than the plan allows.

        This checks the input, because too many blocks would have kept their activations by the time that the memory use
        showed the problem.
        """
        if call.block in self._activations and call.input > self._longest[call.block]:
            self._fall_back({})
        return call.under(self._activations)

    def _fall_back_alone(self) -> None:
        """Drop the plan on this rank.

        Ranks that split a sequence must recompute the same blocks, so they keep the plan's choices for activations.
        """
        split = any(weight.model.options.sequence_parallel > 1 for weight in self._params.values())
        self._fall_back(self._activations if split else {})

    def _fall_back(self, activations: dict[int, Activations]) -> None:
        self._expected = None
        self._apply(Decisions(self._depth.least, activations=activations))
        self._buckets.push_unplanned()

    # Between steps, on all ranks together

    def before_edit(self, shards: Sequence[Shard]) -> None:
        """End the step at the first edit of a weight after new gradients, which is a hand-written update."""
        if self._sync_id != self._registry.grads.sync_id and any([shard.owner and shard.weight for shard in shards]):
            # Under tensor parallelism, other groups of ranks may not have heard of a stop signal.
            if not any([weight.model.mesh_keepalive for weight in self._params.values()]):
                signals.end_step()
            self._recorder.begin_update(self._params.values())
            self.end_step(self._params.values())

    def votes_for_step(self, weights: Iterable[ShardedParam]) -> Votes:
        """Vote on whether the plan is stale, and whether other optimizers have yet to step.

        The ranks may differ on both questions, since each may garbage-collect an old model at a different time.
        """
        stepped = self._stepped.union([weight.id for weight in weights])
        unstepped = any(
            weight.grad_state.average is not Average.NONE and weight.id not in stepped
            for weight in self._params.values()
        )
        return Votes.of(any={"doubts plan": self._doubts_plan(), "unstepped": unstepped})

    def _doubts_plan(self) -> bool:
        """Say, before an update, whether this step may call for a new plan.

        If no rank doubts the plan, the step ends without another barrier.
        """
        if self._expected is None or self._stale or self._has_new_sizes():
            return True
        events = self._recorder.events
        crowded = any(event.memory > self._expected[event.backward] for event in events if event.kind != "update")
        updating = events and events[-1].kind == "update"  # It is true if another optimizer has stepped already.
        return crowded or signature(events if updating else [*events, Event("update")]) != self._planned

    def end_step(self, stepped: Iterable[ShardedParam]) -> None:
        """Make a new plan if the step needs one, once the step's last optimizer has updated its weights."""
        weights = list(stepped)
        votes = self.step_votes
        self.step_votes = _DOUBTFUL
        # If new gradients have arrived since the last optimizer ran, the other optimizers were not part of its step.
        if self._stepped and self._sync_id != self._registry.grads.sync_id:
            self._awaits_optimizers = False
        self._sync_id = self._registry.grads.sync_id
        if compat.autograd.in_backward():  # An optimizer in a hook steps one parameter, and the pass goes on.
            return
        self._stepped |= {weight.id for weight in weights}
        if self._awaits_optimizers and votes.any("unstepped"):
            return
        self._stepped = set()
        trace = self._recorder.finish()
        models = {weight.model for weight in weights}
        self._recorder.follow()
        if all(model.budget == "min" for model in models):
            return
        stale = trace is not None and self._is_stale(trace)
        # A reason to replan that only the update revealed, such as a new peak, waits for the next step.
        if not votes.any("doubts plan"):
            self._stale = stale
        elif self._agreement.any_rank(stale or self._stale, "plan", "ending a step"):
            self._stale = False
            models |= {
                weight.model for number in (trace.sizes if trace else ()) if (weight := self._params.get(number))
            }
            with compat.tensors.plain_ops():
                self._replan(trace, models)

    def _is_stale(self, trace: Trace) -> bool:
        """Say whether the step calls for a new plan.

        A step with a different sequence of events does so only when that sequence has occurred twice in a row.
        """
        shape = signature(trace.events)
        previous = self._previous
        self._previous = shape
        if memory := self._comm.streams.memory():
            self._note_unseen(trace, memory)
        trace.reserve = self._unseen
        if self._expected is None or shape == previous != self._planned or self._has_new_sizes():
            return True
        if self._unseen - self._planned_unseen > (self.limit or 0) * _DRIFT_SHARE:
            return True
        return any(e.memory > self._expected[e.backward] for e in trace.events if e.kind != "update")

    def _note_unseen(self, trace: Trace, memory: Memory) -> None:
        """Reserve the memory that the device holds and the trace lacks."""
        # After a fallback, the device's peak may have come from the dropped plan.
        fell_back = self._expected is None and self.limit is not None
        if memory.peak > self._device_peak and not fell_back:  # The peak was reached in this step.
            predicted = Simulation(with_activations(trace, None), self._comm.hardware).run(self.decisions()).peak
            self._unseen = max(self._unseen, memory.peak - predicted)
        self._device_peak = memory.peak
        # The allocator's peak covers the life of the process, so an earlier, higher peak hides this step's peak. The
        # memory that is allocated between steps can always be measured.
        untracked = memory.allocated - max(self._recorder.live, self._recorder.last_live)
        if untracked > self._unseen:
            retained = sum([c.tensor.nbytes for w in self._params.values() if (c := w.shard.copies.get("retained"))])
            deferred = sum(
                [s.local_grad.nbytes for s in self._registry.grads.local.values() if s.local_grad is not None]
            )
            self._unseen = max(self._unseen, untracked - retained - deferred)

    def _has_new_sizes(self) -> bool:
        """Say whether a weight has outgrown the plan, as when training leaves autocast."""
        return any([weight.nbytes > weight.planned_nbytes for weight in self._params.values()])

    def _replan(self, trace: Trace | None, models: set[ModelState]) -> None:
        """Make a new plan.

        Each rank plans for its own step. All then take the minimum of each decision, which fits on every rank.
        """
        limit = self.limit_for(models)
        assert limit is not None
        self.limit = limit
        self._expected = None
        self._planned_unseen = self._unseen
        stated = min((model.budget for model in models if isinstance(model.budget, int)), default=math.inf)
        needed = smallest_budget(dataclasses.replace(trace, reserve=0), self._comm.hardware) if trace else 0
        mine = choose(trace, self._comm.hardware, limit) if trace else Decisions(self._depth.least)
        votes = Votes.of(any={"too small": needed > stated}, minimum=_as_levels(mine))
        votes = self._agreement.barrier("decisions", "planning", votes=votes).votes
        self._apply(_from_levels(votes))
        if votes.any("too small"):
            needs = self._comm.exchange(
                torch.tensor([needed], device=self._comm.device), "the memory that each rank needs", replicas=True
            )
            raise _too_small(int(stated), int(needs.max()), trace)
        if trace:  # A rank with no trace has voted for the least of everything.
            spare = self._watch(trace, limit)
            if self._activations:
                self._allow_for_longer(trace, spare)

    def _allow_for_longer(self, trace: Trace, spare: float) -> None:
        """Work out the largest input of each block that the plan has room for.

        This assumes that temporary memory grows in proportion to the input. All ranks take the lowest limit.
        """
        inputs: dict[int, int] = {}
        for call in (event.call for event in trace.events if event.call):
            inputs[call.block] = max(call.input, inputs.get(call.block, 0))
        memory = [event.memory for event in with_activations(trace, self._activations).events]
        largest = max(*inputs.values(), 1)
        mine = torch.tensor([int(largest * (1 + spare / max(max(memory) - min(memory), 1)))], device=self._comm.device)
        agreed = int(self._comm.exchange(mine, "the longest batch that fits", replicas=True).min())
        self._longest = {block: nbytes * max(agreed, largest) // largest for block, nbytes in inputs.items()}

    def _watch(self, trace: Trace, limit: int) -> float:
        """Set the limits that `expect` watches during a step, and return the bytes that the plan leaves spare."""
        simulation = Simulation(with_activations(trace, self._activations), self._comm.hardware)
        # Half of the margin is for small differences between steps, and half for what the profile does not see.
        timeline = simulation.run(self.decisions())
        margin = limit * (1 - 1 / MARGIN) / 2
        slack = max(0, limit / MARGIN - timeline.peak) + margin
        planned = [pair for pair in zip(simulation.trace.events, timeline.memory) if not pair[0].repeated]
        self._ceilings = [(e.weights, e.memory + max(0, limit / MARGIN - total) + margin) for e, total in planned]
        passes = [event for event, _ in planned if event.kind != "update"]
        self._expected = {
            backward: slack + max((e.memory for e in passes if backward or not e.backward), default=0)
            for backward in (False, True)
        }
        first = next((index for index, event in enumerate(passes) if event.kind == "gradient"), len(passes))
        accumulates = any(not event.backward for event in passes[first:])
        self._accumulation = (
            0 if accumulates else sum(trace.sizes[weight].local_grad for weight in simulation.gradients)
        )
        self._planned = signature(trace.events)
        return slack

    def _apply(self, decisions: Decisions) -> None:
        before = self.decisions()
        self._depth.buckets = decisions.prefetch_depth
        self._activations = decisions.activations
        for weight in self._params.values():
            reshard, defer = least(weight.model.options.stage)
            weight.reshard = max(reshard, decisions.reshard.get(weight.id, reshard))
            weight.planned_nbytes = weight.nbytes
            weight.defer_reduce = defer or weight.id in decisions.defer_reduce
            if not weight.reshard.keeps(backward=True) and not weight.pin_count:
                weight.shard.retain(None)
        if self.decisions() != before:
            self._agreement.replay.forget()
        self._registry.sets.invalidate()


def _as_bits(decisions: Decisions) -> int:
    """Encode the decisions as checkpoints store them. This encoding is part of the checkpoint format."""
    weights = sum((1 << keep) - 1 << 3 * weight for weight, keep in decisions.reshard.items())
    weights += sum(4 << 3 * weight for weight in decisions.defer_reduce)
    return weights << _DEPTH_BITS | (1 << decisions.prefetch_depth) - 1


def _from_bits(bits: int, weights: Iterable[int]) -> Decisions:
    fields = {weight: bits >> _DEPTH_BITS + 3 * weight & 7 for weight in weights}
    keep = {weight: ReshardPolicy((field & 3).bit_count()) for weight, field in fields.items()}
    return Decisions((bits % 2**_DEPTH_BITS).bit_count(), keep, {weight for weight in fields if fields[weight] & 4})


def _as_levels(decisions: Decisions) -> dict[str, list[int]]:
    """List each decision by id. A higher level costs more memory, so every rank can afford the ranks' minimum."""
    levels: dict[str, Mapping[int, int]] = {
        "depth": {0: decisions.prefetch_depth},
        "reshard": decisions.reshard,
        "defer": dict.fromkeys(decisions.defer_reduce, 1),
        "activations": decisions.activations,
    }
    return {name: [int(by_id.get(n, 0)) for n in range(max(by_id, default=0) + 1)] for name, by_id in levels.items()}


def _from_levels(votes: Votes) -> Decisions:
    return Decisions(
        prefetch_depth=votes.minimum("depth")[0],
        reshard=dict(enumerate(map(ReshardPolicy, votes.minimum("reshard")))),
        defer_reduce={weight for weight, defers in enumerate(votes.minimum("defer")) if defers},
        activations={block: Activations(mode) for block, mode in enumerate(votes.minimum("activations")) if mode},
    )


def _too_small(stated: int, needed: int, trace: Trace | None) -> BudgetError:
    # A larger budget may choose larger buckets, which take up to 1% of it.
    needed = math.ceil(needed * 1.01 / 1024) * 1024
    staged = trace is not None and any(policy.keeps(backward=False) for policy in floor(trace).reshard.values())
    return BudgetError(
        f"memory_budget={stated} ({format_bytes(stated)}) is too small for the step that has just run. "
        f"The smallest that would do is {needed} bytes ({format_bytes(needed)}). To need less, use "
        f"{'stage=3, ' if staged else ''}more ranks, a smaller batch or activations='auto'.",
        needed,
    )
