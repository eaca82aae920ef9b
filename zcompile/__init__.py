"""ZeRO-3 sharded training as a torch.compile backend: `torch.compile(model, backend="zero3")`."""

from zcompile import backend as _backend  # noqa: F401  (registers it)
from zcompile import compiler
from zcompile.runtime.log import comm_log
from zcompile.runtime.model import gathered, shard

__all__ = ["comm_log", "compiler", "gathered", "shard"]
