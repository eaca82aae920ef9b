"""Runs a module as a rank under stock DDP, and never ends its process group.

When DDP holds the last reference to a gloo group, freeing the model can deadlock with gloo's threads over the GIL.
"""

import os
import runpy
import sys

import torch.distributed as dist

del sys.argv[0], sys.path[0]
dist.destroy_process_group = lambda *args: None
if sys.argv[0].startswith("axolotl"):  # It asks for a GPU whenever it has several ranks.
    from transformers import modeling_utils

    modeling_utils.check_and_set_device_map = lambda device_map: None
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
sys.stdout.flush()
os._exit(0)
