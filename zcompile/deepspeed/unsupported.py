"""This module gives each name that DeepSpeed has, and zcompile lacks, an error that says what to use instead."""

from __future__ import annotations

import functools
import re
import sys
from types import ModuleType
from typing import Any, NoReturn

_PACKAGE = "zcompile.deepspeed"
# The first pattern that is found in a name gives its way out.
_WAYS_OUT = {
    "pipe|train_batch$|eval_batch": "For a pipeline, put the layers in an nn.Sequential and shard it at stage 3.",
    "moe|expert": "Build the experts as ordinary modules, as transformers does, and see the option experts.",
    "inference|hybrid|generat": "Call generate on the sharded model, or feed an engine from zcompile.stream_weights.",
    "sequence|ulysses": "Set sequence_parallel_size in the config.",
    "tp_|tensor_parallel|module_inject|mpu": "Split the model with torch's parallelize_module, and pass a mesh.",
    "estimate|autotun": "Run zcompile plan, or call zcompile.explain.",
    "flops|profil|timer|monitor|tensorboard|wandb|breakdown": "Call zcompile.report, whose result a logger takes.",
    "checkpoint|state_dict|save|load": "Use the engine's save_checkpoint and load_checkpoint, or zcompile.export.",
    "nvme|aio|swap|offload": "Offload to the CPU through the config, or with the engine's offload_states.",
    "compression|quant|linear|lora": "Use PEFT, with bitsandbytes or torchao for quantized weights.",
    "norm|clip": "Set gradient_clipping in the config, and read the engine's get_global_grad_norm().",
    "ops|optimizer|adam|lamb": "Pass an optimizer from torch.optim to initialize.",
    "group|rank|world|comm": "Use torch.distributed.",
    "zero|partition|param": "Read a parameter as usual on any rank, and write it on all ranks together.",
    "data|loader|curriculum": "Use torch's DataLoader.",
    "config|_enabled|_size": "Read the engine's config, which is a dict.",
    "": "Use plain PyTorch, which works on a sharded model. docs/deepspeed.md lists the names that exist.",
}


def way_out(name: str) -> str:
    return next(text for pattern, text in _WAYS_OUT.items() if re.search(pattern, name.lower()))


def explanation(name: str) -> str:
    """Return the message for a missing `name`, which is given without the package's own name."""
    return f"DeepSpeed's {name} is not supported by zcompile. {way_out(name)}"


def explain_missing_names() -> None:
    """Make the package's modules explain the names that they lack.

    `from module import name` drops the text of an `AttributeError`, but if the module has a `__path__`, it first asks
    the finders for a submodule of that name.
    """
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{_PACKAGE}.") and "__getattr__" not in vars(module):
            vars(module)["__getattr__"] = functools.partial(_refuse_attribute, module)
            vars(module).setdefault("__path__", [])
    sys.meta_path.append(_LastFinder())


def _refuse_attribute(module: ModuleType, name: str) -> NoReturn:
    raise AttributeError(explanation(f"{module.__name__}.{name}".removeprefix(f"{_PACKAGE}.")))


class _LastFinder:
    def find_spec(self, name: str, *args: Any) -> None:
        if name.startswith(f"{_PACKAGE}."):
            raise ModuleNotFoundError(explanation(name.removeprefix(f"{_PACKAGE}.")), name=_PACKAGE)
