"""A stand-in for CUDA and NCCL on torch's CPU build, so that the CUDA branches of zcompile and torch run without a GPU.

It has four devices. Their tensors really are `cuda` ones, but their memory is the host's and their kernels are the
CPU's. docs/testing.md says what it can and cannot show. `device.cpp` is the part beneath torch's dispatcher, and
`patches.py` the part above it. Nothing here imports torch, because the library must be loaded before torch is.
"""

import ctypes
import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

DEVICES = 4
_HERE = Path(__file__).resolve().parent
# Python would report a failure here and go on, without the device.
_SITE = """
try:
    __import__("support.standin").standin.install()
except Exception:
    __import__("traceback").print_exc()
    __import__("os")._exit(1)
"""


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def is_possible():
    """A CUDA build of torch has registered its own device already."""
    return sys.platform == "linux" and not (_torch_folder() / "lib" / "libtorch_cuda.so").exists()


def environment():
    """The variables that give the device to a Python process, and to each one that it starts."""
    path = [str(_build().parent), str(_HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    interpreted = {"TRITON_INTERPRET": "1"} if importlib.util.find_spec("triton") else {}
    return {"PYTHONPATH": os.pathsep.join(path), **interpreted}


def install():
    assert "torch" not in sys.modules, "torch looks for its CUDA hooks once, so the stand-in must come first"
    library = ctypes.PyDLL(str(_build()))
    from support.standin import patches

    patches.patch_cuda(library)
    patches.patch_nccl()
    if os.environ.get("TRITON_INTERPRET") == "1":
        patches.patch_triton()


def _build():
    """The library, in a folder with a `sitecustomize` that loads it."""
    source, torch = _HERE / "device.cpp", _torch_folder()
    key = hashlib.sha256(source.read_bytes() + f"{_SITE} {torch} {importlib.metadata.version('torch')}".encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cuda-standin" / key.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / "libstandin.so"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            (folder / "sitecustomize.py").write_text(_SITE)
            links = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-Wl,--no-as-needed", "-lc10", "-ltorch_cpu"]
            command = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", f"-I{torch}/include", source, *links]
            subprocess.run([*command, "-o", folder / "partial"], check=True)
            (folder / "partial").rename(library)
    return library
