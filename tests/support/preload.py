"""Imported once by the fork server, so that a new rank process starts at once."""

import torch._functorch.aot_autograd
import torch._inductor.compile_fx
import torch.distributed.checkpoint  # noqa: F401

import support.models
import support.trainers  # noqa: F401
import zcompile  # noqa: F401
