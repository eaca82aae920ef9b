"""This module exposes private helpers of torch's Muon."""

from torch.optim import _muon

newton_schulz = _muon._zeropower_via_newtonschulz
muon_rate = _muon._adjust_lr
