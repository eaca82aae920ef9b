"""zcompile provides ZeRO-3 sharded training as a torch.compile backend: `torch.compile(model, backend="zero3")`."""

from sys import modules as _modules
from types import ModuleType as _ModuleType

from zcompile import _moved, backend, compiler, optim  # noqa: F401  (`_moved` and `backend` register on import)
from zcompile.checkpoint.exporting import full_state_dict
from zcompile.checkpoint.loading import load_checkpoint
from zcompile.checkpoint.saving import save_checkpoint
from zcompile.checkpoint.streaming import stream_weights
from zcompile.deepspeed.initializing import add_config_arguments, init_distributed, initialize
from zcompile.explanation import explain
from zcompile.pretrained import export, from_pretrained
from zcompile.profiling import comm_log
from zcompile.reporting import report
from zcompile.sharding.contexts import gathered, no_sync
from zcompile.sharding.offloaded import offloaded
from zcompile.sharding.shard import shard
from zcompile.stopping.signals import stop_requested

__version__ = "0.2.0"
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
    "offloaded",
    "optim",
    "report",
    "save_checkpoint",
    "shard",
    "stop_requested",
    "stream_weights",
]

# Public functions report `zcompile` as their module, so that neither help() nor a pickle names an internal module.
for _name in __all__:
    if callable(_public := globals()[_name]):
        _public.__module__ = __name__

del deepspeed  # type: ignore[name-defined]  # noqa: F821  (Only a script's own import of it reaches `__getattr__`.)


def __getattr__(name: str) -> _ModuleType:
    """Return `zcompile.deepspeed`. A script that uses it in DeepSpeed's place wants `HfDeepSpeedConfig` to follow."""
    if name != "deepspeed":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from zcompile.integrations.hf import patches

    patches.follow_hf_deepspeed_config()
    return _modules[f"{__name__}.deepspeed"]
