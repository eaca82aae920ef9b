"""This package holds optimizers on sharded parameters.

`step.py` makes any optimizer run on local shards, and `Muon` is the public one.
"""

from zcompile.optim.muon import Muon

__all__ = ["Muon"]
Muon.__module__ = __name__
