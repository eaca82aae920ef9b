"""ZeRO-3 sharded training as a torch.compile backend: `torch.compile(model, backend="zero3")`."""

from zcompile import backend as _backend  # noqa: F401  (registers it)
from zcompile import compiler
from zcompile.checkpoint.exporting import full_state_dict
from zcompile.checkpoint.loading import load_checkpoint
from zcompile.checkpoint.saving import save_checkpoint
from zcompile.deepspeed.initializing import add_config_arguments, init_distributed, initialize
from zcompile.explanation import explain
from zcompile.pretrained import export, from_pretrained
from zcompile.profiling import comm_log
from zcompile.sharding.contexts import gathered, no_sync
from zcompile.sharding.shard import shard

__all__ = [
    "add_config_arguments",
    "comm_log",
    "compiler",
    "explain",
    "export",
    "from_pretrained",
    "full_state_dict",
    "gathered",
    "init_distributed",
    "initialize",
    "load_checkpoint",
    "no_sync",
    "save_checkpoint",
    "shard",
]
