"""Imported once by the fork server, so that a new rank process starts at once."""

import contextlib

import torch._functorch.aot_autograd
import torch._inductor.compile_fx
import torch.distributed.checkpoint  # noqa: F401

import zcompile  # noqa: F401

with contextlib.suppress(ImportError):  # the tests that need it are then skipped
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401
