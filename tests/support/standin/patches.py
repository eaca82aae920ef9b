"""What the CPU build lacks above the dispatcher: `torch.cuda`'s bindings, an `nccl` backend, and Triton's driver."""

import ctypes
import datetime
import math
import os
import types
import warnings

import torch

from support.standin import DEVICES


def patch_cuda(library):
    """`torch.accelerator` reaches the library by itself, so most of `torch.cuda` can be sent there."""
    cuda, generic = torch.cuda, torch.accelerator

    def index(device=None):
        return cuda._utils._get_device_index(device, optional=True)

    def exchange_device(device):
        before = generic.current_device_index()
        generic.set_device_index(device)
        return before

    class Stream(torch.Stream):
        cuda_stream = property(lambda self: self.stream_id)

        def __new__(cls, device=None, priority=0, **identity):
            return super().__new__(cls, **identity or {"device": torch.device("cuda", index(device))})

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
            return torch.Event("cuda", enable_timing=enable_timing)  # its `elapsed_time` refuses a subclass

    def set_sync_debug_mode(mode):
        ctypes.c_int.in_dll(library, "standin_sync_is_error").value = mode in (2, "error")

    def resize_storage(storage, nbytes, on_host=torch.UntypedStorage.resize_):
        """FSDP2 frees and restores weights so."""
        if not storage.is_cuda:
            return on_host(storage, nbytes)
        library.standin_resize(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(nbytes))
        return storage

    def histc(values, *args, on_floats=torch.histc, **kwargs):
        """CUDA's counts whole numbers too, which transformers' experts rely on."""
        if values.is_cuda and not values.is_floating_point():
            return on_floats(values.double(), *args, **kwargs).to(values.dtype)
        return on_floats(values, *args, **kwargs)

    torch.UntypedStorage.resize_, torch.histc = resize_storage, histc

    properties = types.SimpleNamespace(
        name="Stand-in", major=8, minor=0, total_memory=16 << 30, multi_processor_count=108, warp_size=32,
        regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, max_threads_per_block=1024,
        shared_memory_per_block=49152, shared_memory_per_block_optin=166912, gcnArchName="Stand-in",
        memory_clock_rate=1215000, memory_bus_width=5120,
    )  # fmt: skip
    for name, value in {
        "getDeviceCount": lambda: DEVICES,
        "getDevice": torch._C._accelerator_getDeviceIndex,
        "setDevice": torch._C._accelerator_setDeviceIndex,
        "getCurrentStream": lambda device: (generic.current_stream(device).stream_id, device, 1),
        "getDefaultStream": lambda device: (0, device, 1),
        "getCurrentRawStream": lambda device: generic.current_stream(device).stream_id,
        "setStream": lambda **identity: generic.set_stream(Stream(**identity)),
        "synchronize": generic.synchronize,
        "memoryStats": lambda device: torch._C._accelerator_getDeviceStats(device),
        "resetPeakMemoryStats": generic.reset_peak_memory_stats,
        "resetAccumulatedMemoryStats": lambda device: None,
        "getMemoryFraction": lambda device: 1.0,
        "emptyCache": lambda: None,
        "sleep": lambda cycles: None,
    }.items():
        setattr(torch._C, f"_cuda_{name}", value)
    vars(cuda).update(
        _initialized=True,
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda device: exchange_device(device),  # Dynamo needs two functions
        Stream=Stream,
        Event=Event,
        default_generators=(torch.default_generator,) * DEVICES,
        device_count=lambda: DEVICES,
        get_device_properties=lambda device=None: properties,
        is_current_stream_capturing=lambda: False,
        mem_get_info=lambda device=None: generic.get_memory_info(index(device)),
        set_sync_debug_mode=set_sync_debug_mode,
    )


def patch_nccl():
    c10d = torch.distributed.distributed_c10d

    class ProcessGroupNCCL(c10d.ProcessGroupGloo):
        Options = type("Options", (), {})

        def __init__(self, store, rank, size, options):
            super().__init__(store, rank, size, options._timeout)

        def _group_start(self):
            """Only NCCL needs its aborts grouped."""

        _group_end = _group_start

    c10d.ProcessGroupNCCL, c10d._NCCL_AVAILABLE = ProcessGroupNCCL, True
    torch.distributed.Logger.set_runtime_stats_and_log = lambda self: None  # DDP's, which has no timer for CUDA here
    c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
    torch._C._nccl_version, torch._C._nccl_version_suffix = lambda: 2 << 32 | 28 << 16, lambda: b""


def patch_triton():
    """Triton's interpreter runs kernels in NumPy. It lacks a driver and libdevice, which Inductor's code needs."""
    import numpy as np
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    class Driver(CudaDriver):
        def __init__(self):
            self.get_current_device = torch.cuda.current_device

        def get_current_target(self):
            return GPUTarget("cuda", 80, 32)

    def in_place(self, args, kwargs):
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor) and value.numel() and not (value.is_cuda and value.data_ptr()):
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return args, kwargs

    def on_blocks(function):
        def call(*values):
            blocks = [interpreter.interpreter_semantic.to_tensor(value) for value in values]
            data = np.asarray(function(*(block.handle.data for block in blocks)))
            dtype, stored = (tl.int1, bool) if data.dtype == bool else (blocks[0].dtype, blocks[0].handle.data.dtype)
            kind = tl.block_type(dtype, list(data.shape)) if any(block.shape for block in blocks) else dtype
            return tl.tensor(interpreter.TensorHandle(data.astype(stored), dtype), kind)

        return call

    def with_floats(value, convert=interpreter._implicit_cvt):
        """A compiled kernel gets a float as a scalar tensor."""
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    same = "ceil cos exp exp2 expm1 floor fmod isinf isnan log log10 log1p log2 signbit sin sqrt tan tanh trunc"
    functions = {name: getattr(np, name) for name in same.split()} | {"pow": np.power, "nearbyint": np.rint}
    functions |= {"rsqrt": lambda x: 1 / np.sqrt(x), "erf": np.vectorize(math.erf)}
    vars(libdevice).update({name: on_blocks(function) for name, function in functions.items()})
    os.environ.setdefault("TORCHINDUCTOR_SHAPE_PADDING", "0")  # it goes by timings
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|standin")  # masked lanes hold anything
    triton.runtime.driver.set_active(Driver())
    interpreter.GridExecutor._init_args_hst, interpreter.GridExecutor._restore_args_dev = in_place, lambda *_: None
    interpreter._implicit_cvt = with_floats
    interpreter.InterpretedFunction.run = torch.compiler.disable(interpreter.InterpretedFunction.run)
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
