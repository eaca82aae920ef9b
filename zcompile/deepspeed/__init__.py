"""This package provides DeepSpeed's names, config files and engine on top of `zcompile.shard`.

Scripts use it through `import zcompile.deepspeed as deepspeed`.

DeepSpeed itself is never imported. For each name, docs/deepspeed.md says whether it behaves as in DeepSpeed, behaves
differently, or is refused.
"""

from zcompile.deepspeed import aliases, checkpointing, comm, ops, utils, zero
from zcompile.deepspeed.accelerator import get_accelerator
from zcompile.deepspeed.engine import Engine as DeepSpeedEngine
from zcompile.deepspeed.initializing import add_config_arguments, init_distributed, initialize

# This is the version of DeepSpeed that we follow. Scripts check it to decide which DeepSpeed functions to call.
__version__ = "0.20.4"
__all__ = [
    "DeepSpeedEngine",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "ops",
    "utils",
    "zero",
]

aliases.install()
