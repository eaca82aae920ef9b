"""`param_dtype` computes what FSDP2's does, and a parameter is still one object with one gradient."""

import copy
import functools
import gc
import io
import weakref

import pytest
import torch
from support.models import WIDTH, Blocks, Custom, Stack, gpt2, language_loss, llama
from support.ranks import on_ranks
from support.reference import Trial, count, matches_unsharded, patient, whole
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import zcompile

exact_paths = pytest.mark.parametrize("path", ["eager", "aot_eager"])  # Inductor's fused kernels round less often.


def assert_fsdp2s_gradients(model, loss, path, prepare=None, **options):
    """`loss` takes what to call, and the trial."""
    ours, theirs = Trial(path, param_dtype="bfloat16", **options), Trial("whole")
    mesh = torch.distributed.init_device_mesh("cpu", (ours.world,))
    peer = fully_shard(copy.deepcopy(model), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    run = prepare(model) if prepare else ours.prepare(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(3):
        optimizer.zero_grad()
        peer.zero_grad()
        with patient():
            for called, trial in [(run, ours), (peer, theirs)] * 2:
                loss(called, trial).backward()
        for (name, param), expected in zip(model.named_parameters(), peer.parameters(), strict=True):
            assert param.dtype == param.grad.dtype == torch.float32
            expected = expected.grad.full_tensor()
            assert (whole(param.grad) - expected).norm() <= 2e-6 * expected.norm(), name
        optimizer.step()


def plain_loss(run, trial):
    output = run(trial.inputs())
    assert output.dtype == torch.bfloat16
    return output.float().square().mean()


@pytest.mark.sampled(5)
@exact_paths
@pytest.mark.parametrize("build", [llama, gpt2])
@on_ranks(2, 3)
def test_language_models_get_fsdp2s_gradients(build, path):
    assert_fsdp2s_gradients(build(), language_loss, path)


def reads_weights_itself(model, x):
    assert model.gain.dtype == next(model.parameters()).dtype == x.dtype == torch.bfloat16
    assert not torch.is_autocast_enabled("cpu")
    wide = nn.functional.linear(x.float(), model.layers[0].weight.float()) * (1 + model.gain.float())
    return nn.functional.linear(model.layers[0](wide.type_as(x)), model.layers[0].weight.t())


def checkpoints_a_function(model, x):
    return checkpoint(lambda x: model.layers[0](x * model.gain), x, use_reentrant=False)


@exact_paths
@pytest.mark.parametrize("forward", [reads_weights_itself, checkpoints_a_function])
@on_ranks(3)
def test_all_of_the_models_code_sees_narrow_weights(forward, path):
    assert_fsdp2s_gradients(Custom(forward, 1, gain=torch.randn(WIDTH) / 99), plain_loss, path)


@pytest.mark.rotated(3)
@pytest.mark.parametrize("way", ["sequential", "function", "method", "blocks", "recomputed"])
@on_ranks(2)
def test_every_way_to_compile(way):
    def prepare(model):
        zcompile.shard(model, param_dtype="bfloat16", compiler="aot_eager", transport="collective", **options)
        if way == "function":
            return torch.compile(lambda x: model(x), backend="zero3", fullgraph=True)
        for part in {"method": [model], "blocks": getattr(model, "blocks", [])}.get(way, []):
            part.compile(backend="zero3")
        return model if way in ("method", "blocks") else torch.compile(model, backend="zero3", **arguments)

    options = {"activations": "recompute"} if way == "recomputed" else {}
    arguments = {"fullgraph": way == "sequential"}
    model = nn.Sequential(nn.Linear(WIDTH, 7), nn.LayerNorm(7)) if way == "sequential" else Blocks()
    assert_fsdp2s_gradients(model, plain_loss, "aot_eager", prepare)
    assert "Graphs: 0" not in str(zcompile.explain(model, None))


@exact_paths
@on_ranks(2)
def test_hooks_and_autograd_grad_see_the_float32_parameter(path):
    model, seen = Blocks(), []
    run = Trial(path, param_dtype="bfloat16").prepare(model)
    weight, bias = model.blocks[1].linear.weight, model.blocks[1].linear.bias
    loss = run(torch.ones(2, WIDTH)).float().square().sum()
    (own,) = torch.autograd.grad(loss, weight, retain_graph=True)
    assert own.dtype == torch.float32 and weight.grad is None
    weight.register_hook(lambda grad: seen.append(grad) or 2 * grad)
    bias.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.dtype))
    loss.backward()
    assert torch.float32 in seen and torch.equal(whole(weight.grad), 2 * own)
    assert model.blocks[1].linear.weight is weight


@exact_paths
@on_ranks(2)
def test_a_write_in_forward_reaches_the_master_and_a_later_one_is_noticed(path):
    def body(model, x):
        model.gain.data.clamp_(max=1.001)
        return model.layers[0](x * model.gain)

    model = Custom(body, 1, gain=torch.linspace(0.5, 1.5, WIDTH))
    run = Trial(path, param_dtype="bfloat16").prepare(model)
    loss = run(torch.ones(WIDTH)).sum()
    assert torch.equal(whole(model.gain), torch.linspace(0.5, 1.5, WIDTH).clamp(max=1.001))
    with torch.no_grad():
        model.layers[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert {param.dtype for param in model.parameters()} == {torch.float32}  # also after a backward pass that raised


def through_blocks(model, x):
    return Blocks.forward(model, x).float().square().mean()


def freezes_a_block_for_a_while(model, x):
    model.blocks[1].requires_grad_(False)
    loss = through_blocks(model, x)
    model.blocks[1].requires_grad_(True)
    return loss


def unfreezes_a_block(model, x):
    for param in model.blocks[0].parameters():
        param.requires_grad = True
    return through_blocks(model, x)


def names_the_inputs_of_backward(model, x):
    through_blocks(model, x).backward(inputs=list(model.blocks[1].parameters()))


def scales_by_a_gradient(model, x):
    (grad,) = torch.autograd.grad(through_blocks(model, x), model.blocks[2].linear.weight)
    return through_blocks(model, x) * grad.float().norm()


def keeps_its_loss(model, x, reentrant=None):
    def call(number, block, x):
        return block(x) if reentrant is None or not number else checkpoint(block, x, use_reentrant=reentrant)

    model.kept_loss = Blocks.forward(model, x, call).float().square().mean()


INSIDE_FORWARD = {
    "freezes": (freezes_a_block_for_a_while, {}),
    "unfreezes": (unfreezes_a_block, {}),
    "inputs": (names_the_inputs_of_backward, {}),
    "autograd.grad": (scales_by_a_gradient, {}),
    "kept, checkpoint": (functools.partialmethod(keeps_its_loss, reentrant=False), {}),
    "kept, reentrant": (functools.partialmethod(keeps_its_loss, reentrant=True), {}),
    "kept, recomputed": (keeps_its_loss, {"activations": "recompute"}),
}


@pytest.mark.sampled(3)
@exact_paths
@pytest.mark.parametrize("name", INSIDE_FORWARD)
@on_ranks(3)
def test_forward_may_treat_a_narrowed_parameter_as_the_real_one(name, path):
    body, options = INSIDE_FORWARD[name]

    def script(trial):
        model = type("Model", (Blocks,), {"forward": body, "kept_loss": None})()
        model.blocks[0].requires_grad_(name != "unfreezes")
        run = trial.prepare(model.bfloat16() if trial.path == "whole" else model)
        for _ in range(2):
            model.zero_grad()
            if (loss := run(trial.inputs().bfloat16()) or model.kept_loss) is not None:
                loss.backward()
            for param in model.parameters():
                grad = whole(param.grad)
                if trial.path == "whole" and grad is not None:
                    torch.distributed.all_reduce(grad := grad.float() / trial.world)
                trial.see(grad)

    matches_unsharded(script, path, 2e-6, param_dtype="bfloat16", **options)


@on_ranks(2)
def test_freezing_replacing_and_raising_between_calls():
    model = Trial("eager", param_dtype="bfloat16").prepare(Stack(1))
    layer, x = model.layers[0], torch.ones(WIDTH)
    model(x)
    layer.weight.requires_grad_(False)
    layer.bias.data = torch.zeros(WIDTH)
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(3))
    output = model(x)
    output.sum().backward()
    assert layer.weight.grad is None and layer.bias.grad is not None and layer.bias.dtype == torch.float32
    assert torch.equal(output, nn.functional.linear(x.bfloat16(), whole(layer.weight).bfloat16()).tanh())


@exact_paths
@on_ranks(2)
def test_float32_buffers_and_statistics_need_no_casts_from_the_user(path):
    model = Custom(lambda model, x: model.layers[1](model.norm(model.layers[0](x + model.positions))), 2)
    model.positions, model.norm = nn.Buffer(torch.randn(WIDTH)), nn.BatchNorm1d(WIDTH)
    output = Trial(path, param_dtype="bfloat16").prepare(model)(torch.randn(5, WIDTH))
    output.sum().backward()
    assert output.dtype == torch.bfloat16 and model.norm.running_var.dtype == torch.float32
    assert model.layers[0](output).dtype == torch.float32  # Outside the model's call, weights have their own dtype.


@exact_paths
@on_ranks(3)
def test_weights_and_gradients_travel_in_16_bits(path):
    model = llama()
    trial, size = Trial(path, param_dtype="bfloat16"), sum(param.numel() for param in model.parameters())
    run = trial.prepare(model)
    zcompile.comm_log.reset()
    with patient():
        loss = language_loss(run, trial)
        assert count("allgather", "bytes") == 2 * size
        loss.backward()
    assert count("reduce_scatter", "bytes") == 2 * size


@pytest.mark.parametrize("hooked", [False, True])
@on_ranks(2)
def test_the_model_can_be_copied_pickled_and_freed(hooked):
    model, x = zcompile.shard(Stack(), param_dtype="bfloat16"), torch.ones(WIDTH)
    if hooked:
        model.layers[0].bias.register_hook(lambda grad, model=model: None)
    model(x).sum().backward()
    assert torch.equal(copy.deepcopy(model)(x), model(x))
    torch.save(model, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x).dtype == torch.float32
    weight = weakref.ref(model.layers[0].weight._weight)
    del model
    gc.collect()
    assert weight() is None
