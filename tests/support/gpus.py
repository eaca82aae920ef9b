"""Where the CUDA tests run: on this machine's GPUs, or else on the stand-in device."""

import importlib.util

import pytest
import torch

from support import standin

REAL = torch.cuda.is_available()
COUNT = torch.cuda.device_count() if REAL else standin.DEVICES * standin.is_possible()


def environment():
    """For a process that is to have the devices. Asking NVML whether there is a GPU leaves it able to fork."""
    return {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"} if REAL else standin.environment()


def needs_gpus(count=1):
    reason = f"needs {count} GPUs" if COUNT else "needs a GPU, or for the stand-in device the CPU build of torch"
    return pytest.mark.skipif(count > COUNT, reason=reason)


def needs(*libraries):
    missing = [name for name in libraries if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


every_path = pytest.mark.parametrize("path", ["eager", "aot_eager", pytest.param("inductor", marks=needs("triton"))])
