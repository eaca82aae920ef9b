"""This module is *the switch*: a rank of `zcompile launch --trainer` runs it, with `[-m] TARGET ARGUMENTS...`.

It makes the patches of `hf/patches.py`, and then runs the target unedited.
"""

from __future__ import annotations

import functools
import os
import runpy
import sys

from zcompile.integrations.hf import patches


@functools.cache
def _sharded_class(trainer: type) -> type:
    from zcompile.integrations.transformers import TrainerMixin

    if issubclass(trainer, TrainerMixin):
        return trainer
    return type(trainer.__name__, (TrainerMixin, trainer), {"__module__": trainer.__module__})


def main() -> None:
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    target = sys.argv[0]
    asks_for_help = not {"-h", "--help"}.isdisjoint(sys.argv)
    patches.switch(_sharded_class)
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(target))
            runpy.run_path(target, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    if not (patches.state.has_switched or asks_for_help):
        sys.exit(
            f"zcompile launch: {target} made no trainer that derives from transformers' Trainer, so zcompile has "
            "trained nothing. If it starts a launcher of its own, name the script or module that each rank runs."
        )


if __name__ == "__main__":
    main()
