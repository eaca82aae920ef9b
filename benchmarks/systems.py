"""The systems under test. Each takes the plain model and returns a function that runs one training step."""

import contextlib
import functools
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
from ablations import ABLATIONS
from workload import Workload

Step = Callable[[torch.Tensor], torch.Tensor]
TRAINER = "zcompile-trainer"
FRUGAL = {"transport": "collective", "memory_budget": "min"}
BF16 = FRUGAL | {"param_dtype": "bfloat16"}
AMPLE = {"transport": "collective", "memory_budget": "16GiB"}


def plain_loop(model: torch.nn.Module, workload: Workload, no_sync: Callable = contextlib.nullcontext) -> Step:
    optimizer = workload.build_optimizer(model)

    def step(batches: torch.Tensor) -> torch.Tensor:
        for number, tokens in enumerate(batches, 1):
            with no_sync() if number < len(batches) else contextlib.nullcontext():
                loss = model(input_ids=tokens, labels=tokens).loss
                (loss / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def zcompile_with(model: torch.nn.Module, workload: Workload, options: dict, compiled: bool = True) -> Step:
    import zcompile

    model = torch.compile(model, backend="zero3", options=options) if compiled else zcompile.shard(model, **options)
    return plain_loop(model, workload, lambda: zcompile.no_sync(model))


def zcompile_without(model: torch.nn.Module, workload: Workload, ablation: str) -> Step:
    ABLATIONS[ablation]()
    return zcompile_with(model, workload, FRUGAL)


def zcompile_hybrid(model: torch.nn.Module, workload: Workload) -> Step:
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(model.device.type, (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    return zcompile_with(model, workload, BF16 | {"mesh": mesh})


def through_trainer(model: torch.nn.Module, workload: Workload, steps: int, finished: Callable[[float], None]) -> None:
    """The same batches and optimizer, in Trainer's own loop. It tells `finished` each step's loss."""
    import transformers

    from zcompile.integrations.transformers import Trainer

    class Report(transformers.TrainerCallback):
        def on_log(self, *args, logs, **kwargs):
            if "loss" in logs:
                finished(logs["loss"])

    # Steps, micro-batches, ranks, rows: the order in which Trainer deals rows out.
    ranks = [torch.stack(workload.batches(rank, steps)) for rank in range(dist.get_world_size())]
    rows = [{"input_ids": row, "labels": row} for row in torch.stack(ranks, 2).flatten(0, 3)]
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=workload.batch[0],
            gradient_accumulation_steps=workload.micro_batches, lr_scheduler_type="constant", max_grad_norm=0,
            logging_steps=1, save_strategy="no", use_cpu=model.device.type == "cpu", disable_tqdm=True,
            train_sampling_strategy="sequential",
        )  # fmt: skip
        optimizers = (workload.build_optimizer(model), None)
        Trainer(model, args, train_dataset=rows, callbacks=[Report], optimizers=optimizers, zcompile=FRUGAL).train()


def no_communication(model: torch.nn.Module, workload: Workload) -> Step:
    return plain_loop(torch.compile(model), workload)


def ddp(model: torch.nn.Module, workload: Workload) -> Step:
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    return plain_loop(wrapped, workload, wrapped.no_sync)


def fsdp2(model: torch.nn.Module, workload: Workload, **options: object) -> Step:
    return plain_loop(apply_fsdp2(model, **options), workload)


def apply_fsdp2(
    model: torch.nn.Module, compiler: str | None = None, our_reduce: bool = False, **options: object
) -> torch.nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    reduce_scatter = _OurReduceScatter() if our_reduce else None
    for module in (*blocks, model):
        if compiler and module is not model:
            module.compile(backend=compiler)
        fully_shard(module, mesh=mesh, **options)
        if reduce_scatter:
            module.set_custom_reduce_scatter(reduce_scatter)
    return model


class _OurReduceScatter:
    """zcompile's reduce-scatter on gloo, which moves half the bytes of gloo's own, in FSDP2's schedule."""

    def __init__(self) -> None:
        from zcompile import compat
        from zcompile.comm.transport import PairwiseTransport

        self._transport = PairwiseTransport(
            compat.distributed.default_store(), dist.get_rank(), dist.get_world_size(), 600
        )

    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        self._transport.reduce_scatter([input_tensor.view(group.size(), -1)], [output_tensor])(600)
        if op == dist.ReduceOp.AVG:
            output_tensor.div_(group.size())


def deepspeed_zero3(model: torch.nn.Module, workload: Workload, releases: bool = True) -> Step:
    import deepspeed

    frugal = {
        "stage3_max_reuse_distance": 0,
        "stage3_max_live_parameters": 1e7,
        "stage3_prefetch_bucket_size": 5e6,
        "reduce_bucket_size": 5e6,
    }
    config = {
        "train_micro_batch_size_per_gpu": workload.batch[0],
        "gradient_accumulation_steps": workload.micro_batches,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": 3} | (frugal if releases else {}),
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=workload.build_optimizer(model), config=config)

    def step(batches: torch.Tensor) -> torch.Tensor:
        for tokens in batches:
            loss = engine(input_ids=tokens, labels=tokens).loss
            engine.backward(loss)
            engine.step()
        return loss

    return step


SYSTEMS: dict[str, Callable[[torch.nn.Module, Workload], Step]] = {
    "no-communication": no_communication,
    "ddp": ddp,
    "fsdp2": fsdp2,
    "fsdp2-compiled": functools.partial(fsdp2, compiler="inductor"),
    "deepspeed": deepspeed_zero3,
    "fsdp2-no-reshard": functools.partial(fsdp2, reshard_after_forward=False),
    "fsdp2-our-reduce": functools.partial(fsdp2, our_reduce=True),
    "deepspeed-defaults": functools.partial(deepspeed_zero3, releases=False),
    "zcompile": functools.partial(zcompile_with, options=FRUGAL),
    "zcompile-eager": functools.partial(zcompile_with, options=FRUGAL, compiled=False),
    "zcompile-exchange": functools.partial(zcompile_with, options=FRUGAL | {"experts": "exchange"}),
    "zcompile-ample": functools.partial(zcompile_with, options=AMPLE),
    "zcompile-defaults": functools.partial(zcompile_with, options={}),
    **{f"zcompile-no-{name}": functools.partial(zcompile_without, ablation=name) for name in ABLATIONS},
}
_ZERO_PLUS_PLUS = {"secondary_shards": 2, "quantize_weights": True, "quantize_gradients": True}
ACROSS_HOSTS = {
    "bf16": functools.partial(zcompile_with, options=BF16),
    "hybrid": zcompile_hybrid,
    **{name: functools.partial(zcompile_with, options=BF16 | {name: on}) for name, on in _ZERO_PLUS_PLUS.items()},
    "zero++": functools.partial(zcompile_with, options=BF16 | _ZERO_PLUS_PLUS),
}
ZERO3_PEERS = ("fsdp2", "fsdp2-compiled", "deepspeed")
