"""This module refuses to step a parameter that is not sharded, if its value would then diverge between the ranks.

zcompile does not average such a parameter's gradient. What happens depends on where the parameter is:

- In a model whose other parts are sharded, the parameter is refused.
- In an optimizer that also has sharded parameters, or in no known module, it is refused once it differs by rank.
- Inside DDP it is left alone. So is a parameter of a separate module with its own optimizer, such as a probe that only
  one rank trains.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from zcompile import compat
from zcompile.control.ballots import Votes
from zcompile.control.fingerprints import as_numbers, fingerprint
from zcompile.errors import ShardingError
from zcompile.runtime.context import Runtime, live_runtimes
from zcompile.tensor.subclass import ShardedTensor, weight_of


@dataclass
class _Record:
    """This is what is known of one optimizer's unsharded parameters, by their ids."""

    placed: set[int] = field(default_factory=set)
    compared: dict[int, str] = field(default_factory=dict)  # It has a name for each parameter that is compared.
    had_gradient: set[int] = field(default_factory=set)
    steps: int = 0


_records: weakref.WeakKeyDictionary[Optimizer, _Record] = weakref.WeakKeyDictionary()


def check(optimizer: Optimizer, params: list[Tensor], runtimes: list[Runtime]) -> None:
    """Check the optimizer's unsharded parameters before a step.

    `runtimes` are the runtimes of the optimizer's sharded parameters.
    """
    others = [param for param in params if type(param) is not ShardedTensor]
    plain = {id(p): p for p in others if not (compat.tensors.is_wrapper(p) or is_lazy(p)) and p.requires_grad}
    if not plain:
        return
    record = _records.setdefault(optimizer, _Record())
    if new := {key: param for key, param in plain.items() if key not in record.placed}:
        record.compared |= _place(new, beside_sharded=bool(runtimes))
        record.placed |= new.keys()
        record.steps = 0
    record.steps += 1
    keys = [key for key in plain if key in record.compared]
    first_gradients = {key for key in keys if plain[key].grad is not None} - record.had_gradient
    record.had_gradient |= first_gradients
    # A comparison waits for the device, so it runs only when a parameter gets its first gradient, and at steps 1, 2, 4,
    # 8 and so on.
    if keys and (first_gradients or record.steps.bit_count() == 1):
        _require_alike([plain[key] for key in keys], [record.compared[key] for key in keys], runtimes)


def check_before_saving(runtime: Runtime) -> None:
    """Compare the unsharded parameters once more, since the ranks may have come apart since their last comparison."""
    named = [
        (param.detach(), record.compared[id(param)])
        for optimizer, record in list(_records.items())
        for group in optimizer.param_groups
        for param in group["params"]
        if id(param) in record.compared and type(param) is not ShardedTensor
    ]
    if named:
        _require_alike([param for param, _ in named], [name for _, name in named], [], among=[runtime])


def _place(params: dict[int, Tensor], beside_sharded: bool) -> dict[int, str]:
    """Find the modules that hold `params`, and return the names of the parameters to compare between ranks, by id.

    Raise if a parameter must be refused at once. A parameter does not know its module, nor a module its parent, so this
    function searches all live objects.
    """
    modules = compat.frames.live_modules()
    synced = (module for module in modules if isinstance(module, nn.parallel.DistributedDataParallel))
    suspects = params.keys() - {id(param) for module in synced for param in module.parameters()}
    names: dict[int, str] = {}
    for members in sorted((dict(nn.Module.named_parameters(module)) for module in modules), key=len, reverse=True):
        found = {id(param): name for name, param in members.items() if id(param) in suspects}
        if found and any(weight_of(param) for param in members.values()):
            raise ShardingError(
                f"{next(iter(found.values()))} is not sharded, though other parts of its model are, so it would train "
                "unsynchronized. Call zcompile.shard on the whole model: before compiling parts of it, and again "
                "after an insert()."
            )
        names = found | names
    if suspects and not Runtime.has_existed and _has_peers():
        raise ShardingError(
            'The script uses backend="zero3", but has sharded no model, so this optimizer would train '
            "unsynchronized. Pass the model itself to torch.compile, or call zcompile.shard(model)."
        )
    # A tensor that is not an `nn.Parameter` is taken for an input that each rank optimizes for itself.
    loose = {key for key in suspects - names.keys() if isinstance(params[key], nn.Parameter)}
    compared = suspects if beside_sharded else loose
    return {key: names.get(key) or f"a parameter of shape {list(params[key].shape)}" for key in compared}


def _has_peers() -> bool:
    return (dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))) > 1


def _require_alike(
    params: list[Tensor], names: list[str], runtimes: list[Runtime], among: Sequence[Runtime] = ()
) -> None:
    """Raise if the values or the gradients of `params` differ by rank.

    An optimizer with no sharded parameter may exist on only one rank, so the check is skipped if the peers do not join
    it.
    """
    # A runtime closes once all its weights are gone, so hold one weight of each runtime during the comparison.
    held = {
        runtime: next(iter(runtime.registry.params.values()), None) for runtime in runtimes or among or live_runtimes()
    }
    runtime = max(filter(held.get, held), key=lambda runtime: len(runtime.client.names), default=None)
    if runtime is None or len(runtime.client.names) == 1 or runtime.write_phase:
        return
    with compat.tensors.plain_ops():
        marks = as_numbers([fingerprint([param, param.grad]) for param in params])
    what = f"stepping {names[0]}, which is not sharded"
    # Peers that have read a gradient are waiting at the gradient sync.
    if runtimes:
        runtime.sync_grads_if_needed(what)
    votes = Votes.of(same={"values": marks})
    verdict = runtime.agreement.try_agree(("unsharded", len(params)), what, votes=votes, training=bool(runtimes))
    if not verdict.lockstep or verdict.votes.same("values"):
        return
    differing = (name for name, mark in zip(names, marks) if not runtime.agreement.all_equal(mark, what))
    raise ShardingError(
        f"The ranks have different values or gradients of {next(differing)}, which is not in a sharded model, so they "
        "would train apart. Make it a parameter of the model before sharding, or all-reduce its gradient. If it is "
        "meant to differ by rank, keep it in a module of its own, with an optimizer of its own."
    )
