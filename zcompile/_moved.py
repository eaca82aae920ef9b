"""Old names of modules, which pickles from earlier releases have in them. Nothing here may ever be removed."""

import sys

from zcompile import deepspeed
from zcompile.compat import modules
from zcompile.deepspeed import optimizers, scaling, schedules
from zcompile.sharding import record_order
from zcompile.transforms import input_gradients, tiled_loss

_MOVED = {
    "zcompile.compat.eager": modules,
    "zcompile.config": deepspeed,
    "zcompile.config.optimizers": optimizers,
    "zcompile.config.scaling": scaling,
    "zcompile.config.schedules": schedules,
    "zcompile.runtime.input_gradients": input_gradients,
    "zcompile.runtime.order": record_order,
    "zcompile.runtime.tiled_loss": tiled_loss,
}

for _name, _module in _MOVED.items():
    _parent, _, _child = _name.rpartition(".")
    sys.modules[_name] = _module
    setattr(sys.modules[_parent], _child, _module)
