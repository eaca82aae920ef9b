"""This module refuses a torch that is too old, and a machine that cannot compile.

The first check runs before anything imports private parts of torch.
"""

from __future__ import annotations

import warnings

import torch
from packaging.version import Version

from zcompile.errors import ShardingError

OLDEST = (2, 11)
NEWEST = (2, 16)


def check_torch(version: str) -> None:
    release = Version(version).release[:2]
    supported = "torch {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if release < OLDEST:
        raise ImportError(f"zcompile needs {supported}, and this is {version}. Upgrade torch.")
    if release > NEWEST:
        warnings.warn(f"zcompile supports {supported}, and has not been tried on {version}.", stacklevel=2)


def require_toolchain(device: torch.device) -> None:
    """Raise if `device` is the CPU and Inductor finds no C++ compiler. Other devices are not checked."""
    from torch._inductor import cpp_builder, exc

    try:
        if device.type == "cpu":
            cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        raise ShardingError(
            "Inductor needs a C++ compiler on the CPU, and found none. Install g++, name another in the CXX "
            'environment variable, or pass the option compiler="aot_eager", which needs none.'
        ) from error


check_torch(torch.__version__)
