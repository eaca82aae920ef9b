"""The steps of torch's Muon."""

from torch.optim import _muon

newton_schulz, muon_rate = _muon._zeropower_via_newtonschulz, _muon._adjust_lr
