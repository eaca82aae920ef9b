"""This module registers aliases for moved modules, so that pickles from earlier releases still load.

Each alias holds only the names that such pickles use.
"""

import sys
from types import ModuleType

from zcompile.compat.modules import apply_to_module
from zcompile.deepspeed.optimizers import Lion
from zcompile.deepspeed.scaling import LossScale
from zcompile.sharding.record_order import record_module
from zcompile.transforms.input_gradients import _require
from zcompile.transforms.tiled_loss import _loss

_MOVED: dict[str, dict[str, object]] = {
    "zcompile.compat.eager": {"apply_to_module": apply_to_module},
    "zcompile.config": {},
    "zcompile.config.optimizers": {"Lion": Lion},
    "zcompile.config.scaling": {"LossScale": LossScale},
    "zcompile.runtime.input_gradients": {"_require": _require},
    "zcompile.runtime.order": {"record_module": record_module},
    "zcompile.runtime.tiled_loss": {"_loss": _loss},
}

for _name, _members in _MOVED.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(_members)
