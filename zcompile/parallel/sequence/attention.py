"""This module runs attention on a slice: it calls the model's attention function between two exchanges.

An attention module looks up its function by a name in its config. So each attention module gets a view of its config,
in which that name selects `_attend`. The model's config is not changed, and nor is any other model's attention.
"""

from __future__ import annotations

import copy
import inspect
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zcompile.ops import library
from zcompile.transforms.tiling import autocast_dtype

KEYWORD = "zcompile_split"  # Blocks pass this keyword down to the attention function with their other keywords.
_PREFIX = "split "
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"


class Split(NamedTuple):
    """A `Split` tells attention how the call is split.

    Values that vary by rank or by batch are held in tensors, so that they cause no recompile.
    """

    ranks: int
    rank: Tensor
    key: Tensor | None  # This identifies the call's `Slices`. It is None in a trial, where tokens do not mix.
    tokens: Tensor  # This tensor is as long as the full sequence.
    position_ids: Tensor | None  # These are the positions of the full sequence.


def is_attention(module: nn.Module) -> bool:
    return hasattr(module, "config") and _REGISTRY in names_used_by(module)


def names_used_by(module: nn.Module) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()


def install(module: Any) -> None:
    if not isinstance(module.config, ConfigView):
        scope = inspect.unwrap(type(module).forward).__globals__
        module.config = ConfigView(module.config, scope[_REGISTRY], scope.get("eager_attention_forward"))


class ConfigView:
    def __init__(self, config: Any, registry: Any, eager: Any) -> None:
        vars(self).update(_config=config, _registry=registry, _eager=eager)

    @property
    def _attn_implementation(self) -> str:
        """Return the name under which `_attend` is registered.

        It ends with the name in the real config, because some models search that name for "flash".
        """
        return f"{_PREFIX}{self._config._attn_implementation}"

    def register(self) -> None:
        """Register `_attend` as an attention function.

        This runs before each call of the model, since the name in the real config may have changed.
        """
        self._registry.register(self._attn_implementation, _attend)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> ConfigView:
        return ConfigView(copy.deepcopy(self._config, memo), self._registry, self._eager)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the original config, because a pickled model does not split sequences."""
        return operator.getitem, ((self._config,), 0)


class _ModuleView:
    """This view shows a module to the attention function with its true config and this rank's heads."""

    def __init__(self, module: Any, changes: dict[str, Any]) -> None:
        self._module = module
        self._changes = changes
        self.config = module.config._config

    def __getattr__(self, name: str) -> Any:
        return self._changes[name] if name in self._changes else getattr(self._module, name)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run attention on tensors of shape [batch, heads, tokens, width], and return [batch, tokens, heads, width]."""
    view = module.config
    split = kwargs.pop(KEYWORD, None)
    attend = view._registry.get_interface(view._config._attn_implementation, view._eager)
    if split is None:
        return attend(_ModuleView(module, {}), query, key, value, *args, **kwargs)
    if split.key is None:
        return _within_tokens(query, key, value), None
    batch, heads, share, _ = query.shape
    ranks = split.ranks
    tokens = split.tokens.shape[0]
    per_key = heads // key.shape[1]
    # Each rank gets the same number of query heads. If they do not divide evenly, the last head is repeated as padding.
    # A rank also gets the key and value heads that go with its query heads. Key and value heads are repeated as little
    # as possible, such that each serves the same number of the rank's query heads.
    local_heads = -(-heads // ranks)
    served = math.gcd(local_heads, per_key)
    dealt = torch.arange(local_heads * ranks, device=query.device).clamp(max=heads - 1)
    if local_heads * ranks > heads:
        query = query[:, dealt]
    if local_heads * ranks > heads or served < per_key:
        key = key[:, dealt[::served] // per_key]
        value = value[:, dealt[::served] // per_key]

    query, key, value = _trade_tokens_for_heads([query, key, value], split)
    mine = dealt[split.rank * local_heads + torch.arange(local_heads, device=query.device)]
    changes: dict[str, Any] = {"num_key_value_groups": served}
    if kwargs.get("s_aux") is not None:  # These are attention sinks, one for each head.
        kwargs["s_aux"] = changes["sinks"] = kwargs["s_aux"][mine]
    if "position_ids" in kwargs:
        kwargs["position_ids"] = split.position_ids

    def for_my_heads(extra: Any) -> Any:
        """Return the part of a mask or a bias that belongs to this rank's heads."""
        return extra[:, mine] if isinstance(extra, Tensor) and extra.ndim == 4 and extra.shape[1] > 1 else extra

    extras = {name: for_my_heads(extra) for name, extra in kwargs.items()}
    result = attend(_ModuleView(module, changes), query, key, value, *map(for_my_heads, args), **extras)[0]

    padded = nn.functional.pad(result, (0, 0, 0, 0, 0, share * ranks - tokens))
    back = library.exchange(padded.reshape(batch, ranks, share, local_heads, -1).transpose(0, 1), split.key, None, 0)
    return back.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :heads].contiguous(), None


def _trade_tokens_for_heads(tensors: list[Tensor], split: Split) -> list[Tensor]:
    """Exchange a slice of all heads for all tokens of this rank's heads, in one collective and in attention's dtype."""
    dtype = autocast_dtype(tensors[0]) or tensors[0].dtype
    # The shape is [ranks, tokens, batch, a rank's heads x width], so the full sequence arrives in order with no copy.
    parts = [t.to(dtype).unflatten(1, (split.ranks, -1)).permute(1, 3, 0, 2, 4).flatten(3) for t in tensors]
    arrived = library.exchange(torch.cat(parts, dim=3), split.key, None, 0).flatten(0, 1)[: split.tokens.shape[0]]
    pieces = arrived.split([part.shape[3] for part in parts], dim=2)
    return [piece.unflatten(2, (-1, t.shape[3])).permute(1, 2, 0, 3) for piece, t in zip(pieces, tensors)]


def _within_tokens(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return a stand-in for attention, in which each token depends only on its own query, key and value."""
    marks = sum(tensor.mean((1, 3)) for tensor in (query, key, value) if tensor.shape[2] == query.shape[2])
    shape = (query.shape[0], query.shape[2], query.shape[1], value.shape[3])
    return torch.as_tensor(marks)[:, :, None, None].expand(shape).to(value.dtype).contiguous()
