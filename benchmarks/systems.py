"""The systems under test. Each takes the plain model and returns a function that runs one training step."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from workload import BATCH, build_optimizer

Step = Callable[[torch.Tensor], torch.Tensor]
OPTIONS = {"transport": "collective", "memory_budget": "min"}


def plain_loop(model: torch.nn.Module) -> Step:
    optimizer = build_optimizer(model)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def zcompile_compiled(model: torch.nn.Module) -> Step:
    return plain_loop(torch.compile(model, backend="zero3", options=OPTIONS))


def zcompile_eager(model: torch.nn.Module) -> Step:
    import zcompile

    return plain_loop(zcompile.shard(model, **OPTIONS))


def no_communication(model: torch.nn.Module) -> Step:
    return plain_loop(torch.compile(model))


def ddp(model: torch.nn.Module) -> Step:
    return plain_loop(torch.nn.parallel.DistributedDataParallel(model))


def fsdp2(model: torch.nn.Module, compiled: bool = False) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    for block in model.model.layers:
        if compiled:
            block.compile()
        fully_shard(block, mesh=mesh)
    return plain_loop(fully_shard(model, mesh=mesh))


def deepspeed_zero3(model: torch.nn.Module) -> Step:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": 0.0,
        "zero_optimization": {
            "stage": 3,
            "stage3_max_reuse_distance": 0,
            "stage3_max_live_parameters": 1e7,
            "stage3_prefetch_bucket_size": 5e6,
            "reduce_bucket_size": 5e6,
        },
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=build_optimizer(model), config=config)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


SYSTEMS: dict[str, Callable[[torch.nn.Module], Step]] = {
    "no-communication": no_communication,
    "ddp": ddp,
    "fsdp2": fsdp2,
    "fsdp2-compiled": lambda model: fsdp2(model, compiled=True),
    "deepspeed": deepspeed_zero3,
    "zcompile-eager": zcompile_eager,
    "zcompile": zcompile_compiled,
}
ZERO3_PEERS = ("fsdp2", "fsdp2-compiled", "deepspeed")
