"""This package makes optimizers work on sharded parameters.

`step.py` makes any optimizer run on local shards. `Muon` is the package's only public name.
"""

from zcompile.optim.muon import Muon

__all__ = ["Muon"]
Muon.__module__ = __name__
