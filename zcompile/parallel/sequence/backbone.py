"""This module handles one call of a backbone: it slices the tokens at the first block and joins them after the last."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from zcompile import compat
from zcompile.control.ballots import digest
from zcompile.control.wire import raw_bytes
from zcompile.errors import ShardingError, some
from zcompile.parallel.sequence import arguments, attention, checks, hooks
from zcompile.parallel.sequence.calls import Around, intercepted
from zcompile.parallel.sequence.group import Group
from zcompile.parallel.sequence.mixers import Mixers, Sliced, is_mixer
from zcompile.parallel.sequence.slices import Slices
from zcompile.runtime.context import runtime_of
from zcompile.transforms.snapshot import generators

_FINAL_NORMS = ("norm", "ln_f", "final_norm", "final_layernorm", "final_layer_norm")


class Backbone:
    """This object is stored on a backbone, and holds what is known about its blocks."""

    def __init__(self, stack: str, mixers: Mixers) -> None:
        self.stack = stack
        self.mixers = mixers
        self.views: list[attention.ConfigView] = []
        self._seen: object = None

    def __reduce__(self) -> Any:
        """Pickle nothing, because a pickled model does not split sequences."""
        return tuple, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Backbone:
        return Backbone(self.stack, copy.deepcopy(self.mixers, memo))

    def watch_hooks(self, model: nn.Module) -> list[hooks.WatchedHook]:
        watched = hooks.watch(model.get_submodule(self.stack))
        for hook in watched:
            warnings.warn(
                f"The hook {hook.name} is on or inside a block of {self.stack}, and so sees only this rank's slice of "
                "the tokens. For all of them, pass output_hidden_states=True.",
                stacklevel=1,
            )
        return watched

    def prepare(self, model: nn.Module, group: Group) -> None:
        """Check the blocks, and install the mixers and the split attention, before a call.

        This is repeated only if the blocks have changed since the last call, as when adapters are added.
        """
        blocks = list(model.get_submodule(self.stack).children())
        if (seen := (runtime_of(group.model).registry.param_count, list(map(id, blocks)))) != self._seen:
            for mixer in checks.find_mixers(checks.Stack(model, self.stack)):
                self.mixers.add(mixer)
            found: list[Any] = [part for block in blocks for part in block.modules() if attention.is_attention(part)]
            for module in found:
                attention.install(module)
            self.views = list({id(module.config._config): module.config for module in found}.values())
            self._seen = seen
        for view in self.views:
            view.register()

    def add_mixer_around(self, model: nn.Module, culprit: nn.Module) -> bool:
        """Make the layer that holds `culprit` a mixer. Return False if there is no such layer, or it is one already."""
        layer = checks.layer_around(checks.Stack(model, self.stack), culprit)
        if layer is None or is_mixer(layer):
            return False
        self.mixers.add(layer)
        return True


def is_backbone(module: Any) -> TypeGuard[Any]:
    return isinstance(vars(module).get("_sequence_backbone"), Backbone)


class Pass:
    """A `Pass` is one call of the outermost model, which may call the backbone more than once.

    `trial.py` overrides the methods that mark where slices begin and end, and where they pass between modules.
    """

    def __init__(self, slices: Slices) -> None:
        self.slices = slices
        self.splits_head = False
        self.watched_hooks: list[hooks.WatchedHook] = []
        self.running: list[tuple[str, nn.Module]] = []  # Only a trial lists the modules whose calls have not ended.
        self._tokens = 0
        # These blocks have run on the current slices. The list is empty while the sequence is not sliced.
        self._visited: list[str] = []
        # These are the slices of arguments that all blocks get, keyed by the id of the full tensor.
        self._slices: dict[int, tuple[Tensor, Tensor]] = {}
        self._while_sliced = contextlib.ExitStack()
        # This has the backbone's last result, its version, and its slice.
        self._joined: tuple[Tensor, int, Tensor] | None = None

    def begin_slices(self, batch: int, tokens: int, backbone: nn.Module) -> None:
        self.record_nodes()

    def record_nodes(self) -> None:
        """Record the autograd nodes that are created from now until `end_slices`."""
        self._while_sliced.enter_context(self.slices.group.sliced_nodes.recording())

    def end_slices(self, at_loss: bool) -> None:
        self._while_sliced.close()

    def enter(self, hidden: Tensor) -> Tensor:
        """Return the slice to pass to a block or the head. A trial overrides this to pass other values."""
        return hidden

    def inspect(self, name: str, module: nn.Module, value: Any) -> None:
        """Look at a slice that the code of `module` has computed. Only a trial does anything here."""

    def close(self) -> None:
        self._slices.clear()
        self._while_sliced.close()

    def run(self, model: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the backbone on slices. `inner` must return a `ModelOutput`."""
        if kwargs.get("output_attentions", getattr(model.config, "output_attentions", False)):
            raise ShardingError("With sequence_parallel no rank has all heads, so output_attentions cannot be given.")
        state = model._sequence_backbone
        self._backbone = model
        self.watched_hooks += state.watch_hooks(model)
        blocks = {block: name for name, block in model.get_submodule(state.stack).named_children()}
        parent = model.get_submodule(state.stack.rpartition(".")[0])
        norm = next((module for name, module in parent.named_children() if name in _FINAL_NORMS), None)
        arounds: dict[nn.Module, Around] = {
            block: functools.partial(self._block, block, f"{state.stack}.{name}") for block, name in blocks.items()
        }
        end = list(blocks)[-1] if norm is None else norm
        self.watched_hooks += hooks.watch(end)
        arounds[end] = functools.partial(self._end, end, arounds.get(end))
        try:
            with intercepted(arounds), checks.naming_shape_errors(state.stack, model, self.running):
                output = inner(*args, **self._with_sliced_images(kwargs))
        finally:
            self.close()
        if self._visited:
            checks.refuse(state.stack, end, "does not follow the blocks that ran")
        self._join_collected(output)
        return output

    def _with_sliced_images(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Slice the image features that models such as Qwen3-VL add between blocks, at the places that a mask marks."""
        mask = kwargs.get("visual_pos_masks")
        features = kwargs.get("deepstack_visual_embeds")
        if mask is None or features is None:
            return kwargs
        mine = self.slices.slice(mask)
        rows = self.slices.slice(mask.flatten().cumsum(0).view(mask.shape) - 1)[mine]
        return kwargs | {"visual_pos_masks": mine, "deepstack_visual_embeds": [part[rows] for part in features]}

    def _block(self, block: nn.Module, name: str, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        hidden, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), args)
        names = arguments.positional_names(type(block).forward)[1:]
        if self._visited:
            self.inspect(f"the code after {self._visited[-1]}", self._backbone, hidden)
        elif hidden.ndim != 3:
            checks.refuse(name, block, "does not take [batch, tokens, width]")
        else:
            hidden = self._first_slice(hidden, (dict(zip(names, args)) | kwargs).get("position_ids"))
        self._visited.append(name)
        args, kwargs = arguments.by_token(self._slice, self._batch, self._tokens, names, args, kwargs)
        if arguments.takes_any_keyword(type(block).forward):
            kwargs[attention.KEYWORD] = self._split
        output = inner(self.enter(hidden), *args, **kwargs)
        self.inspect(name, block, output[0] if isinstance(output, tuple | list) else output)
        return output

    def _first_slice(self, hidden: Tensor, positions: Tensor | None) -> Tensor:
        group = self.slices.group
        self._batch, self._tokens = hidden.shape[:2]
        full = torch.empty(self._tokens, dtype=torch.bool, device=hidden.device)
        self._split = attention.Split(group.size, group.rank_tensor, self.slices.key, full, positions)
        self._while_sliced.enter_context(_drawing_apart(group.rank, hidden.device))
        mixers = self._backbone._sequence_backbone.mixers
        self._while_sliced.enter_context(mixers.running(Sliced(self.slices, self._batch, self._tokens)))
        self.begin_slices(self._batch, self._tokens, self._backbone)
        part = self.slices.slice(hidden)
        if part.requires_grad:  # A backward pass may reach this slice without running any of the group's collectives.
            part.register_hook(lambda _: group.watch_backward())
        return part

    def _slice(self, full: Tensor, dim: int) -> Tensor:
        if id(full) not in self._slices:
            self._slices[id(full)] = full, self.slices.slice(full, dim)
        return self._slices[id(full)][1]

    def _end(
        self, end: nn.Module, around: Around | None, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if self._visited and not around:
            self.inspect(f"the code after {self._visited[-1]}", self._backbone, next(iter(args), None))
        output = around(inner, args, kwargs) if around else inner(*args, **kwargs)
        if not self._visited:
            return output
        part = output[0] if isinstance(output, tuple | list) else output
        self.inspect("the last layer", end, part)
        self.end_slices(at_loss=False)
        # The join's description names the blocks that ran, so it raises if they differ between ranks. Such ranks have
        # paired one block's exchanges with another block's.
        full = self.slices.join(
            part, self._tokens, f"the results of {some(self._visited, 3)} ({digest(self._visited)[:6]})"
        )
        self._visited = []
        self._joined = (full, 0 if full.is_inference() else compat.tensors.version(full), part)
        return (full, *output[1:]) if isinstance(output, tuple | list) else full

    def slice_again(self, hidden: Tensor) -> Tensor:
        """Return this rank's slice of `hidden`, for the head.

        If `hidden` is still the backbone's result, reuse the slice that it was joined from, which saves a collective in
        the backward pass.
        """
        joined = self._joined
        self._joined = None
        if joined and hidden.grad_fn is not None and _is_same(hidden, *joined[:2]):
            return joined[2]
        return self.slices.slice(hidden)

    def _join_collected(self, output: Any) -> None:
        """Join what transformers has collected from inside the blocks. A router's balancing loss needs all tokens."""
        share = len(self.slices.places(self._tokens))

        def join(part: Any) -> Any:
            if not isinstance(part, Tensor) or part.shape[:-1].numel() != self._batch * share:
                return part
            full = self.slices.join(part.reshape(self._batch, share, -1), self._tokens, "an output")
            return full if part.ndim == 3 else full.flatten(0, 1)

        for name in ("hidden_states", "router_logits"):
            if output.get(name):
                output[name] = tuple(map(join, output[name]))


@contextlib.contextmanager
def _drawing_apart(rank: int, device: torch.device) -> Iterator[None]:
    """Give each rank different random numbers in this context, so that the slices get different dropout masks."""
    generator = generators(device)[-1]
    shared = generator.get_state()
    own = generator.manual_seed(int(digest((rank, zlib.crc32(raw_bytes(shared)))), 16) % 2**63).get_state()
    try:
        yield
    finally:
        drew = not torch.equal(generator.get_state(), own)
        generator.set_state(shared)
        if drew:
            torch.rand(1, generator=generator, device=generator.device)


def _is_same(hidden: Tensor, full: Tensor, version: int) -> bool:
    node: Any = hidden.grad_fn
    while node not in (None, full.grad_fn) and node.name() in ("AliasBackward0", "SliceBackward0", "ViewBackward0"):
        node = node.next_functions[0][0]
    watched = any(tensor.retains_grad or compat.tensors.has_user_hooks(tensor) for tensor in (hidden, full))
    alike = (hidden.shape, hidden.stride(), compat.tensors.version(full)) == (full.shape, full.stride(), version)
    return node is full.grad_fn and alike and not watched
