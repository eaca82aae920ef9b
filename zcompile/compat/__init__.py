"""This package holds every use of a private torch API, and every difference between torch versions.

Callers name the module too, as in `compat.tensors.plain_ops()`, so that a reader sees where to look.
"""

# This comes first, so that an old torch is refused before its private parts are imported.
from zcompile.compat import checks

# isort: split
from zcompile.compat import (
    accumulators,
    autograd,
    collective_hook,
    distributed,
    dynamo,
    frames,
    lowering,
    modules,
    optimizers,
    processes,
    subclasses,
    tensors,
    wrapper,
)  # fmt: skip
