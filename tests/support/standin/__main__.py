"""Runs Python on the stand-in device. The arguments are Python's own.

PYTHONPATH=tests python -m support.standin -m torch.distributed.run --standalone --nproc-per-node=2 SCRIPT
"""

import os
import sys

from support import standin

if not standin.is_possible():
    sys.exit("The stand-in device needs the CPU build of torch, on Linux.")
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | standin.environment())
