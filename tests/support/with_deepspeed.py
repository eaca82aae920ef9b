"""Runs a script with the real DeepSpeed, which would first spend minutes on a kernel that gloo can do without."""

import os
import runpy
import sys

import deepspeed

deepspeed.ops.__compatible_ops__ = {}
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it on any CPU
sys.argv.pop(0)
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))  # as if Python had started it
runpy.run_path(sys.argv[0], run_name="__main__")
