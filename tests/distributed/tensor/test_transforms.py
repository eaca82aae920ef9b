"""torch's own transforms and compilers, applied to code that reads sharded weights."""

import functools

import pytest
import torch
from support.models import WIDTH, Custom, Stack
from support.ranks import on_ranks
from support.reference import both_paths, matches_unsharded
from torch import func, nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import zcompile

aten = torch.ops.aten


def selective(model, x, saved):
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    for layer in model.layers:
        x = checkpoint(lambda x, layer=layer: layer(x).tanh(), x, use_reentrant=False, context_fn=contexts)
    return x


def with_other_weights(model, x):
    halved = {name: param / 2 for name, param in model.layers[0].named_parameters()}
    return func.functional_call(model.layers[0], halved, (x,))


def adapted(model, x):
    """One step of meta-learning."""
    layer = model.layers[0]
    params = dict(layer.named_parameters())
    grads = func.grad(lambda params: func.functional_call(layer, params, (x,)).square().mean())(params)
    return func.functional_call(layer, {name: params[name] - 0.1 * grads[name] for name in params}, (x,))


def looped(model, x):
    with torch.no_grad():
        _, y = torch.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, model.layers[1](y)), (torch.tensor(0), x))
    return model.layers[0](y)


def attended(model, x):
    rows = torch.nn.functional.pad(x, (0, 5))[None, None]
    with torch.no_grad():
        y = flex_attention(rows, rows, rows, lambda score, b, h, i, j: score + model.layers[1].bias[j] * i)
    return model.layers[0](y[0, 0, :, :WIDTH])


BODIES = {
    "checkpoint saving products": functools.partial(selective, saved=[aten.addmm.default]),
    "checkpoint saving the rest": functools.partial(selective, saved=[aten.tanh.default, aten.t.default]),
    "jacrev": lambda model, x: torch.vmap(func.jacrev(lambda row: model.layers[0](row).tanh()))(x).sum(1),
    "jvp": lambda model, x: func.jvp(lambda x: model.layers[0](x).tanh(), (x,), (x.sin(),))[1],
    "vmap over a weight": lambda model, x: torch.vmap(lambda row: x * row)(model.layers[0].weight).sum(0),
    "functional_call": with_other_weights,
    "grad": adapted,
    "cond": lambda model, x: torch.cond(x.sum() > 0, model.layers[0], model.layers[1], (x,)),
    "while_loop": looped,
    "map": lambda model, x: map_rows(lambda row: model.layers[0](row).tanh(), x),
    "scan": lambda model, x: scan(lambda h, row: (model.layers[0](h + row).tanh(), h * 2), torch.zeros(WIDTH), x)[1],
    "flex_attention": attended,
    "temporary parameter": lambda model, x: model.layers[1](x) @ nn.Parameter(model.layers[0].weight.T),
}


# torch cannot compile these for a plain model either.
BEYOND_TORCH = {("map", "inductor"), ("scan", "inductor"), *[("scan", "aot_eager")] * (torch.__version__ < "2.13")}


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("kind", "path"),
    [
        pytest.param(kind, path, marks=[pytest.mark.exhaustive] * (path == "inductor"))
        for kind in BODIES
        for path in ("eager", "aot_eager", "inductor")
        if (kind, path) not in BEYOND_TORCH
    ],
)
@on_ranks(2)
def test_a_forward_pass_may_transform_its_layers(kind, path):
    matches_unsharded(lambda trial: trial.fit(Custom(BODIES[kind], 2), steps=2), path, memory_budget="min")


@both_paths
@on_ranks(3)
def test_parametrizations_come_and_go_in_training(path):
    def script(trial):
        model = Stack()
        run = trial.prepare(model)
        trial.train(model, lambda _: trial.loss(run), steps=1)
        parametrizations.weight_norm(model.layers[0])
        parametrizations.orthogonal(model.layers[1], orthogonal_map="cayley")
        parametrize.register_parametrization(model.layers[2], "weight", nn.Tanh())
        trial.train(model, lambda _: trial.loss(run), steps=1)
        for layer in model.layers:
            parametrize.remove_parametrizations(layer, "weight")
        trial.train(model, lambda _: trial.loss(run), steps=1)

    matches_unsharded(script, path)


@on_ranks(2)
def test_a_selective_checkpoint_may_save_all_of_a_compiled_model():
    def policy(context, op, *args, **kwargs):
        return op is not aten.tanh.default

    def script(trial):
        model, contexts = Stack(), functools.partial(create_selective_checkpoint_contexts, policy)
        run = functools.partial(checkpoint, trial.prepare(model), use_reentrant=False, context_fn=contexts)
        trial.train(model, lambda _: trial.loss(run))

    matches_unsharded(script, "aot_eager")


def through_aot(graph, inputs):
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("what", ["layer", "model", "helper", "step"])
@pytest.mark.parametrize("backend", ["aot_eager", through_aot, pytest.param("inductor", marks=pytest.mark.exhaustive)])
@on_ranks(2)
def test_other_backends_may_compile_a_part(backend, what):
    def script(trial):
        torch._dynamo.reset()
        compile = functools.partial(torch.compile, backend=backend) if trial.path == "eager" else lambda f, **_: f
        project = compile(lambda x, weight: (x @ weight).tanh(), fullgraph=True)
        model = Custom(lambda model, x: project(x, model.layers[0].weight.T)) if what == "helper" else Stack()
        trial.prepare(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        if what == "layer":
            model.layers[1].forward = compile(lambda x: nn.Linear.forward(model.layers[1], x), fullgraph=True)
        if what == "step":
            optimizer.step = compile(optimizer.step)
        run = compile(model) if what == "model" else model
        trial.train(model, lambda _: trial.loss(run), optimizer)

    matches_unsharded(script, "eager")


@pytest.mark.rotated(3)
@both_paths
@pytest.mark.parametrize("late", [False, True])
@on_ranks(3)
def test_lazy_layers_are_sharded_once_they_have_a_shape(late, path):
    def script(trial):
        model, lazy = (
            Stack(),
            nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d(track_running_stats=False), nn.LazyLinear(WIDTH)),
        )
        if not late and trial.path != "whole":
            model.layers[1] = lazy
        run = trial.prepare(model)
        model.layers[1] = lazy
        torch.manual_seed(1)
        trial.train(model, lambda _: trial.loss(run), torch.optim.SGD(model.parameters(), lr=0.1))
        assert trial.path == "whole" or len(lazy[0].weight.to_local()) < WIDTH

    matches_unsharded(script, path)


@on_ranks(3)
def test_gradients_and_state_change_shape_in_place():
    class Turning(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                average = self.state[param].setdefault("average", torch.zeros_like(param))
                grad = param.grad.transpose_(0, -1).unsqueeze_(0)
                average.resize_(param.numel()).add_(grad.flatten().cumsum(0)).resize_as_(param)
                grad.squeeze_(0).swapaxes_(0, -1).mul_(2)
                param.sub_(average + grad, alpha=0.1)

    matches_unsharded(lambda trial: trial.fit(Stack(), lambda params: Turning(params, {})), "eager")
    with pytest.raises(RuntimeError, match=r"t_ cannot be applied to layers\.0\.weight"), torch.no_grad():
        zcompile.shard(Stack()).layers[0].weight.t_()


@pytest.mark.filterwarnings("ignore:TypedStorage")
@on_ranks(3)
def test_addresses_tell_which_tensors_share_memory():
    def classes(tensors, key):
        firsts = {}
        return [firsts.setdefault(key(tensor), number) for number, tensor in enumerate(tensors)]

    def script(trial):
        model = Stack()
        model.layers[2].weight = model.layers[0].weight
        trial.prepare(model)
        trial.loss(model).backward()
        first = model.layers[0].weight
        tensors = [*model.state_dict().values(), first, first.data, first[1:], first.grad, model.layers[1].weight.grad]
        trial.see(classes(tensors, lambda tensor: tensor.data_ptr()))
        trial.see(classes(tensors, lambda tensor: tensor.untyped_storage().data_ptr()))
        trial.see(classes(tensors, lambda tensor: tensor.storage().data_ptr()))
        trial.see(
            classes(tensors, lambda tensor: torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
        )
        trial.see([first.is_set_to(tensor) for tensor in tensors])
        trial.see([first[1:].data_ptr() - first.data_ptr(), first.untyped_storage().nbytes()])

    matches_unsharded(script, "eager")


@on_ranks(2)
def test_flex_attention_is_right_under_the_default_compiler():
    def script(trial):
        with torch.no_grad():
            trial.see(trial.prepare(Custom(attended, 2))(trial.inputs(8, WIDTH)))

    matches_unsharded(script, "inductor")
