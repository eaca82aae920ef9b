"""What torch loads when a script first names the "zero3" backend."""

from typing import Any

from zcompile import backend, compat
from zcompile.errors import ShardingError


def __getattr__(name: str) -> Any:
    if name != "zero3":
        raise AttributeError(name)
    if compat.inside_disabled_compile():  # it would return the model as it is, and no code of ours would run again
        raise ShardingError(
            "torch.compile is disabled (by disable=True or TORCHDYNAMO_DISABLE), so the zero3 backend cannot shard "
            "the model and it would train unsynchronized. Use zcompile.shard(model) to shard without compiling."
        )
    return backend.zero3
