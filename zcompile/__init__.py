"""ZeRO-3 sharded training as a torch.compile backend: `torch.compile(model, backend="zero3")`."""

from zcompile import backend as _backend  # noqa: F401  (registers it)
from zcompile import compiler
from zcompile.explanation import explain
from zcompile.runtime.blocks import gathered, no_sync
from zcompile.runtime.log import comm_log
from zcompile.runtime.model import shard

__all__ = ["comm_log", "compiler", "explain", "gathered", "no_sync", "shard"]
