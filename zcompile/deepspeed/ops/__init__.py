"""This package is `deepspeed.ops`: DeepSpeed's optimizers, on torch's kernels."""

from zcompile.deepspeed.ops import adam

__all__ = ["adam"]
