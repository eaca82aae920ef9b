"""This module is `deepspeed.zero`, which builds a model in shards and gives access to unsharded parameters."""

from __future__ import annotations

import contextlib
import enum
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zcompile.deepspeed.reading import read_config
from zcompile.deepspeed.review import Review
from zcompile.errors import ConfigError
from zcompile.options import Options
from zcompile.sharding.building import Builder
from zcompile.sharding.contexts import pinned
from zcompile.sharding.modifying import modified_by
from zcompile.tensor.subclass import ShardedTensor, weight_of

__all__ = [
    "GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter", "unregister_external_parameter",
]  # fmt: skip

_Config = str | os.PathLike[str] | Mapping[str, Any] | None


class ZeroParamStatus(enum.Enum):
    """This enum exists only so that scripts can import it.

    Scripts compare it with a parameter's `ds_status`, but only if the parameter has a `ds_id`. Under zcompile, a
    parameter has neither attribute.
    """

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class Init(contextlib.ContextDecorator):
    """Inside this block, each module is sharded as soon as it is built. All ranks build the same model in it.

    The model starts from the first rank's values. Its parameters keep their shapes, and can be read and written.

    Args:
        module: A model that has been built already, to shard at once.
        data_parallel_group: None, or the group of all ranks.
        mem_efficient_linear: Ignored, because no layer keeps an unsharded weight for the backward pass.
        remote_device: "cpu" keeps the shards in pinned host memory. By default the config's `offload_param` decides.
        pin_memory: Ignored, because shards on the host are always pinned.
        config_dict_or_path: A DeepSpeed config.
        config: Another name for `config_dict_or_path`.
        enabled: False to do nothing.
        dtype: The dtype of the floating-point parameters. By default it is the config's 16-bit dtype, if there is one.
        mpu: Must be None.

    Raises:
        ConfigError: The config cannot be run, or an argument asks for what cannot be done.
        RankMismatchError: The ranks build different modules.
    """

    def __init__(
        self, module: nn.Module | None = None, data_parallel_group: dist.ProcessGroup | None = None,
        mem_efficient_linear: bool = True, remote_device: str | None = None, pin_memory: bool = False,
        config_dict_or_path: _Config = None, config: _Config = None, enabled: bool = True,
        dtype: torch.dtype | None = None, mpu: None = None,
    ) -> None:  # fmt: skip
        self._enabled = enabled
        self._blocks = list[contextlib.AbstractContextManager[None]]()
        if not enabled:
            return
        if mpu is not None or data_parallel_group not in (None, dist.group.WORLD):
            raise ConfigError(
                "zero.Init shards over all ranks, and takes no mpu or data_parallel_group. "
                "Give the ranks to train over as the zcompile section's mesh."
            )
        if remote_device == "nvme":
            raise ConfigError('Nothing is offloaded to NVMe. Pass remote_device="cpu".')
        source = config if config_dict_or_path is None else config_dict_or_path
        review = Review({} if source is None else read_config(source))
        get = review.values.get
        if dtype is None:
            dtype = next((kind for key, kind in _HALVES.items() if get(key) is True), None)
        place = remote_device or get("zero_optimization.offload_param.device")
        on_host = place in ("cpu", torch.device("cpu"))
        options = Options.parse({key: value for key, value in review.under("zcompile.").items() if key == "timeout"})
        self._arguments = (options, dtype, on_host, note_shape)
        if module is not None:
            Builder(*self._arguments).shard(dict(module.named_parameters()))

    def __enter__(self) -> None:
        block = Builder(*self._arguments).watching() if self._enabled else contextlib.nullcontext()
        block.__enter__()
        self._blocks.append(block)

    def __exit__(self, *error: Any) -> None:
        self._blocks.pop().__exit__(*error)


_HALVES = {"bf16.enabled": torch.bfloat16, "fp16.enabled": torch.float16}


def note_shape(param: Tensor) -> None:
    """Give a sharded parameter DeepSpeed's `ds_shape` and `ds_numel` attributes.

    Scripts read the size from these attributes, because under DeepSpeed a sharded parameter is empty.
    """
    if isinstance(param, ShardedTensor):
        vars(param).update(ds_shape=param.shape, ds_numel=param.numel())


class GatheredParameters:
    """Inside this block, `params` are unsharded on every rank. All ranks enter and leave together.

    Args:
        params: A parameter, or an iterable of parameters. Parameters that are not sharded are left alone.
        modifier_rank: The rank whose values all ranks have after the block. If it is None, all ranks must make the same
            edits.
        fwd_module: Ignored, because any module may use any parameter.
        enabled: False to do nothing.

    Raises:
        ValueError: `modifier_rank` is not a valid rank.
        ShardingError: There is a `modifier_rank`, and a parameter is quantized or split by tensor parallelism.
        RankMismatchError: The ranks end with different parameters, shapes or dtypes.
    """

    def __init__(
        self, params: Tensor | Iterable[Tensor | None] | None, modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None, enabled: bool = True,
    ) -> None:  # fmt: skip
        given = [] if not enabled else [params] if params is None or isinstance(params, Tensor) else params
        self._params = [param for param in given if param is not None]
        self._modifier = modifier_rank
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        if self._modifier is None:
            self._stack.enter_context(pinned(list(dict.fromkeys(filter(None, map(weight_of, self._params))))))
        else:
            self._stack.enter_context(modified_by(self._modifier, self._params))

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Check that `parameter` is a parameter, as DeepSpeed does, and do nothing else.

    Under zcompile, any module may use any parameter without registering it.
    """
    if not isinstance(parameter, nn.Parameter):
        raise RuntimeError(f"Expected a torch.nn.Parameter, not {type(parameter).__name__}.")


unregister_external_parameter = register_external_parameter
