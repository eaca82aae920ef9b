"""The names of `zcompile.deepspeed`, against the plain model."""

import contextlib
import copy
import importlib
import io
import json
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.jobs import assert_same
from support.models import WIDTH, Stack, llama
from support.ranks import on_gpus, on_ranks
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import zcompile
import zcompile.deepspeed as deepspeed
from zcompile.deepspeed import utils
from zcompile.deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from zcompile.deepspeed.zero import GatheredParameters, Init
from zcompile.errors import ConfigError, RankMismatchError, ShardingError
from zcompile.tensor.subclass import ShardedTensor, shard_of, weight_of

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "eps": 1e-3}},
    "zero_optimization": {"stage": 3},
    "compile": {"disable": True},
}


def engine_for(model, **changes):
    return deepspeed.initialize(model=model, config=CONFIG | changes)[0]


def batch(device="cpu"):
    """The same on all ranks, so that a plain model needs no averaging."""
    return torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH).to(device)


def step(engine):
    engine.backward(engine(batch(engine.device)).square().sum())
    engine.step()


def assert_follows(engine, plain, optimizer):
    step(engine)
    plain(batch()).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.testing.assert_close(zcompile.full_state_dict(engine.module), plain.state_dict(), rtol=1e-4, atol=1e-5)


def pair(**changes):
    model = Stack()
    plain = copy.deepcopy(model)
    return engine_for(model, **changes), plain, torch.optim.Adam(plain.parameters(), 0.01, eps=1e-3)


class Assorted(nn.Module):
    """Its constructor does to parameters what real ones do."""

    def __init__(self, seen):
        super().__init__()
        self.position = nn.Parameter(torch.empty(5, 6))
        self.embed, self.head = nn.Embedding(7, 6, padding_idx=1), nn.Linear(6, 7)
        self.head.weight = self.embed.weight
        layers = [nn.Linear(6, 6) for _ in range(3)]
        seen += [type(layer.weight) for layer in layers]
        self.layers = nn.Sequential(*layers)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 5, 0, batch_first=True), 2)
        self.recurrent, self.normed = nn.GRU(6, 6), nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
        self.conv = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        nn.init.trunc_normal_(self.position)
        nn.init.orthogonal_(self.layers[0].weight)
        self.layers[1].weight.data = torch.randn(6, 6)
        self.layers[2].bias.data[2:].zero_()
        self.layers[2].requires_grad_(False)

    def forward(self, tokens):
        return self.head(self.normed(self.recurrent(self.encoder(self.layers(self.embed(tokens) + self.position)))[0]))


@pytest.mark.rotated(2)
@pytest.mark.parametrize("seeds", [(0, 0, 0), (0, 1, 2)])
@on_ranks(3)
def test_init_builds_the_first_ranks_model_in_shards(seeds):
    torch.manual_seed(0)
    plain, seen = Assorted([]), []
    next_draw = torch.rand(1)
    torch.manual_seed(seeds[dist.get_rank()])
    with Init():
        model = Assorted(seen)
    assert torch.equal(torch.rand(1), next_draw) is (seeds[dist.get_rank()] == 0)
    assert seen == [ShardedTensor, ShardedTensor, nn.Parameter] and type(nn.Linear(1, 1).weight) is nn.Parameter
    assert all(isinstance(param, ShardedTensor) and param.ds_shape == param.shape for param in model.parameters())
    model.double().float().to("cpu")
    assert all(isinstance(param, ShardedTensor) for param in model.parameters())
    assert_same(zcompile.full_state_dict(model), plain.state_dict())

    engine, tokens = engine_for(model), torch.arange(10).view(2, 5) % 7
    engine.backward(engine(tokens).square().sum())
    plain(tokens).square().sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(utils.safe_get_full_grad(ours), theirs.grad, rtol=1e-4, atol=1e-4)


@on_ranks(3)
def test_until_it_is_initialized_a_model_takes_the_first_ranks_writes_and_no_gradient():
    def build(building, rank):
        torch.manual_seed(rank)
        with building:
            model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
            with GatheredParameters(model[0].weight, modifier_rank=0):
                if not rank:
                    model[0].weight.data.normal_()
            nn.init.orthogonal_(model[1].weight)
        model[0].bias.data.fill_(rank)
        model[1].bias.data.copy_(torch.randn(WIDTH))
        model[2].bias.data = torch.randn(WIDTH)
        nn.init.trunc_normal_(model[2].weight, a=-0.5, b=0.5)
        return model

    plain, model = build(contextlib.nullcontext(), 0), build(Init(), dist.get_rank())
    with pytest.raises(ShardingError, match=r"Give a model from zero\.Init to initialize"):
        model(batch()).sum().backward()
    model.zero_grad()
    engine = engine_for(model)
    assert_same(zcompile.full_state_dict(model), plain.state_dict())
    assert_follows(engine, plain, torch.optim.Adam(plain.parameters(), 0.01, eps=1e-3))


@pytest.mark.parametrize("changes", [{}, {"compile": {"backend": "aot_eager"}}])
@on_ranks(3)
def test_a_block_with_a_modifier_may_come_between_forward_and_backward(changes):
    engine, plain, _ = pair(**changes)
    first, second = (engine(batch()).square().sum() for _ in range(2))
    with GatheredParameters(engine.parameters(), modifier_rank=0):
        first.backward()
    second.backward()
    (2 * plain(batch()).square().sum()).backward()
    for ours, theirs in zip(engine.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(utils.safe_get_full_grad(ours), theirs.grad, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_16_bit_weights_leave_buffers_and_float32_modules_wide(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3, bias=False))
    model.register_buffer("scale", torch.tensor([1.001]))
    engine = engine_for(model, bf16={"enabled": True}, data_types={"keep_in_fp32_modules": ["1"]})
    expected = {
        key: value.bfloat16() if key.startswith("0.") else value
        for key, value in zcompile.full_state_dict(model).items()
    }
    assert_same(engine._consolidated_16bit_state_dict(), None if dist.get_rank() else expected)
    engine.save_16bit_model(tmp_path)
    assert_same(load_file(tmp_path / "model.safetensors"), expected)


@on_ranks(2)
def test_init_takes_its_arguments_and_loads_a_pretrained_model(tmp_path):
    with Init(config_dict_or_path={"bf16": {"enabled": True}}):
        assert nn.Sequential(nn.Linear(3, 3))[0].weight.dtype == torch.bfloat16
    with Init(enabled=False, mpu=object()):
        assert type(nn.Sequential(nn.Linear(3, 3))[0].weight) is nn.Parameter
    Init(module=(built := nn.Linear(3, 3)), dtype=torch.float64)
    assert (type(built.weight), built.weight.dtype) == (ShardedTensor, torch.float64)
    for arguments in ({"mpu": object()}, {"remote_device": "nvme"}):
        with pytest.raises(ConfigError):
            Init(**arguments)

    plain = llama()
    plain.save_pretrained(tmp_path)
    dist.barrier()
    with Init():
        model = type(plain).from_pretrained(tmp_path)
    assert all(isinstance(param, ShardedTensor) for param in model.parameters())
    assert_same(zcompile.full_state_dict(engine_for(model).module), plain.state_dict())
    with pytest.raises(RankMismatchError, match="building"), Init():
        nn.Linear(3, 3 + dist.get_rank())


@pytest.mark.parametrize("changes", [{}, {"zero_optimization": {"stage": 2}}, {"compile": {"backend": "aot_eager"}}])
@on_ranks(3)
def test_one_rank_writes_alone(changes):
    engine, plain, optimizer = pair(**changes)

    def edit(model):
        first, second, *_ = model.parameters()
        first.data[1:].mul_(0.5)
        second.data = torch.full_like(second, 0.25)

    for modifier in (0, 2):
        assert_follows(engine, plain, optimizer)
        with GatheredParameters(engine.parameters(), modifier_rank=modifier):
            assert_same(pickle.loads(pickle.dumps(engine.module.state_dict())), engine.module.state_dict())
            if dist.get_rank() == modifier:
                edit(engine.module)
            else:
                next(engine.parameters()).data.zero_()
        edit(plain)
    with pytest.raises(KeyError), GatheredParameters(engine.parameters(), modifier_rank=0):
        edit(engine.module)
        raise KeyError
    with pytest.raises(ValueError, match="modifier_rank=3"), GatheredParameters(engine.parameters(), modifier_rank=3):
        pass
    with GatheredParameters([*engine.parameters(), None]), GatheredParameters(None, enabled=False):
        edit(engine.module)
        assert all(weight_of(param).pin_count for param in engine.parameters())
    edit(plain)
    assert_follows(engine, plain, optimizer)


@on_ranks(3)
def test_the_safe_helpers():
    engine, plain, optimizer = pair()
    ours, theirs = next(engine.parameters()), next(plain.parameters())
    assert utils.safe_get_full_grad(ours) is utils.safe_get_full_optimizer_state(ours, "exp_avg") is None
    with pytest.raises(ValueError, match="nothing to set"):
        utils.safe_set_full_grad(ours, theirs)
    assert_follows(engine, plain, optimizer)
    with pytest.raises(ValueError, match="keeps no 'momentum'"):
        utils.safe_get_full_optimizer_state(ours, "momentum")
    with pytest.raises(ValueError, match="has 1 elements"):
        utils.safe_set_local_fp32_param(ours, torch.ones(1))

    engine.backward(engine(batch()).square().sum())
    plain(batch()).square().sum().backward()
    for scope in ("full", "local"):
        for name, key, expected in (
            ("fp32_param", (), theirs.data),
            ("grad", (), theirs.grad),
            ("optimizer_state", ("exp_avg",), optimizer.state[theirs]["exp_avg"]),
        ):
            value = getattr(utils, f"safe_get_{scope}_{name}")(ours, *key)
            getattr(utils, f"safe_set_{scope}_{name}")(ours, value.mul_(-0.5), *key)
            torch.testing.assert_close(getattr(utils, f"safe_get_full_{name}")(ours, *key), expected.mul_(-0.5))
    engine.step()
    optimizer.step()
    optimizer.zero_grad()
    assert_follows(engine, plain, optimizer)


@on_ranks(3)
def test_what_rlhf_code_asks_of_the_engine():
    model = Stack()
    model.config, frozen = SimpleNamespace(use_cache=True), next(iter(model.state_dict()))
    model.get_parameter(frozen).requires_grad_(False)
    engine = engine_for(model, bf16={"enabled": True})
    engine.config.use_cache = False
    assert engine.config.use_cache is model.config.use_cache is False and engine.config["bf16"] == {"enabled": True}
    assert json.loads(json.dumps(engine.config)) == copy.deepcopy(engine.config) == engine.config

    narrow = {key: value.bfloat16() for key, value in zcompile.full_state_dict(model).items()}
    assert_same(engine._zero3_consolidated_16bit_state_dict(), None if dist.get_rank() else narrow)
    assert engine.module_state_dict(exclude_frozen_parameters=True).keys() == narrow.keys() - {frozen}

    engine.set_train_batch_size(12)
    engine.set_train_micro_batch_size(3)
    assert (engine.train_batch_size(), engine.gradient_accumulation_steps()) == (18, 2)
    with pytest.raises(ValueError, match="no multiple of 9"):
        engine.set_train_batch_size(12)
    for applied in (False, True):
        engine.empty_partition_cache()
        step(engine)
        assert engine.was_step_applied() is applied
    optimizer = engine.optimizer
    engine.destroy()
    assert not optimizer.state
    step(engine_for(model, bf16={"enabled": True}))


@on_gpus(2)
def test_states_are_offloaded_by_kind_on_a_gpu():
    with Init(remote_device=deepspeed.runtime.zero.offload_config.OffloadDeviceEnum.cpu):
        model = Stack()
        first = next(model.parameters())
        first.data = torch.randn(first.shape) / 4
    assert all(shard_of(param).on_host for param in model.parameters())
    torch.manual_seed(0)
    plain = Stack()
    plain.load_state_dict(zcompile.full_state_dict(model))
    engine, optimizer = engine_for(model), torch.optim.Adam(plain.parameters(), 0.01, eps=1e-3)
    param = next(engine.parameters())
    accelerator = deepspeed.get_accelerator()
    assert accelerator.on_accelerator(param) and accelerator.device(accelerator.current_device()) == param.device

    def on_host():
        return shard_of(param).on_host, shard_of(engine.optimizer.state[param]["exp_avg"]).on_host

    assert_follows(engine, plain, optimizer)
    engine.offload_states(include=["optim_states"])
    assert on_host() == (False, True)
    assert_follows(engine, plain, optimizer)
    engine.offload_states(include=["hp_params"])
    assert on_host() == (True, False)
    engine.offload_states()
    assert on_host() == (True, True)
    engine.reload_states()
    assert on_host() == (False, False)
    with GatheredParameters(param, modifier_rank=1):
        param.data.mul_(dist.get_rank() + 1)
    next(plain.parameters()).data.mul_(2)
    assert_follows(engine, plain, optimizer)
    with pytest.raises(ConfigError, match="NVMe"):
        engine.offload_states(device="nvme")


@on_ranks(2)
def test_optimizers_and_leaf_modules():
    for make, kind in ((FusedAdam, torch.optim.AdamW), (DeepSpeedCPUAdam, torch.optim.AdamW)):
        model = nn.Sequential(Stack())
        plain, config = copy.deepcopy(model), {key: CONFIG[key] for key in CONFIG.keys() - {"optimizer"}}
        assert utils.set_z3_leaf_modules(model, ["Stack"]) == utils.get_z3_leaf_modules(model) == [model[0]]
        optimizer = make(model.parameters(), 0.01, eps=1e-3, weight_decay=0.5)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        assert len({weight_of(param).group for param in model.parameters()}) == 1
        assert_follows(engine, plain, kind(plain.parameters(), 0.01, eps=1e-3, weight_decay=0.5))
    with pytest.raises(ShardingError, match="before initialize"):
        utils.set_z3_leaf_modules(model, [Stack])
    with pytest.raises(ValueError, match="no module"):
        utils.set_z3_leaf_modules(model, [nn.GRU])


@pytest.mark.parametrize(
    ("path", "name", "way_out"),
    [("pipe", "PipelineModule", "nn.Sequential"), ("moe.layer", "MoE", "ordinary"), ("", "init_inference", "generate")],
)
def test_what_is_lacking_names_the_way_out(path, name, way_out):
    refused = getattr(importlib.import_module(f"zcompile.deepspeed.{path}".rstrip(".")), name)
    assert not isinstance(nn.Identity(), refused)
    with pytest.raises(ConfigError, match=way_out):
        refused(nn.Identity())


@pytest.mark.parametrize(
    ("statement", "way_out"),
    [
        ("import zcompile.deepspeed.profiling.flops_profiler", "zcompile.report"),
        ("from zcompile.deepspeed.runtime.utils import clip_grad_norm_", "gradient_clipping"),
        ("from zcompile.deepspeed.zero import TiledLinear", "PEFT"),
        ("from zcompile.deepspeed.ops.adam import ZenFlowAdam", "torch.optim"),
        ("deepspeed.tp_model_init", "parallelize_module"),
    ],
)
def test_any_other_name_says_what_to_use_instead(statement, way_out):
    with pytest.raises((ImportError, AttributeError), match=f"is not supported by zcompile.*{way_out}"):
        exec(statement)
    assert not hasattr(deepspeed, "tp_model_init")


@on_ranks(2)
def test_the_names_of_deepspeed_chat_and_openrlhf():
    from zcompile.deepspeed.checkpoint.utils import clone_tensors_for_torch_save
    from zcompile.deepspeed.compression.helper import recursive_getattr, recursive_setattr
    from zcompile.deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
    from zcompile.deepspeed.runtime.utils import see_memory_usage

    model = nn.Sequential(nn.Sequential(nn.Linear(WIDTH, WIDTH)))
    recursive_setattr(model, "0.0", layer := nn.Linear(WIDTH, 3))
    assert recursive_getattr(model, "0.0") is layer
    groups = split_params_into_different_moe_groups_for_optimizer({"params": model.parameters(), "name": "all"})
    config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}, "compile": {"disable": True}}
    config |= {"fp16": {"enabled": True, "initial_scale_power": 3, "hysteresis": 1}, "optimizer": {"type": "AdamW"}}
    engine, optimizer, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)
    assert engine.zero_optimization() and engine.tput_timer.avg_samples_per_sec() == -float("inf")
    seen = []
    for size in (1, float("inf"), 1):
        engine.backward(engine(torch.ones(1, WIDTH)).sum() * size)
        engine.step()
        optimizer.offload_states(include=["optim_states"], device="cpu", pin_memory=True, non_blocking=True)
        optimizer.reload_states(non_blocking=True)
        seen.append((optimizer.cur_scale, optimizer.overflow))
    assert seen == [(8, False), (4, True), (4, False)]
    engine.tput_timer.update_epoch_count()
    assert engine.tput_timer.epoch_count == 1 and engine.tput_timer.avg_samples_per_sec() > 0
    cloned = clone_tensors_for_torch_save(model.state_dict())
    assert type(cloned["0.0.weight"]) is torch.Tensor and torch.equal(cloned["0.0.weight"], layer.weight)
    with contextlib.redirect_stdout(printed := io.StringIO()):
        see_memory_usage("quiet")
        see_memory_usage("here", force=True)
    assert printed.getvalue().startswith("here\nMA ") == (dist.get_rank() == 0)
    with pytest.raises(AttributeError, match=r"engine\.train_batch is not supported.*pipeline"):
        engine.train_batch()


@on_ranks(3)
def test_claiming_a_model_frees_its_unclaimed_shards_at_once():
    with zcompile.deepspeed.zero.Init():
        model = torch.nn.Linear(7, 5)
    expected = model.weight.detach().full_tensor()
    storage = StorageWeakRef(model.weight.to_local().untyped_storage())
    zcompile.shard(model)
    assert storage.expired() and torch.equal(model.weight.detach().full_tensor(), expected)
