"""This module implements the "zero3" backend of `torch.compile`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from zcompile import compat, passes
from zcompile.backend import captured_outputs, eager, late_weights, regions, unpacking
from zcompile.backend.anchor import Anchor
from zcompile.errors import ShardingError
from zcompile.logs import announce
from zcompile.optim.step import watch_optimizers
from zcompile.options import checked
from zcompile.passes.casts import narrow_transfers
from zcompile.passes.markers import Param, mark_parameters
from zcompile.passes.plan import Plan
from zcompile.passes.recompute import recompute_weights
from zcompile.passes.selective import recompute_cheap_operators
from zcompile.planning.buckets import Buckets
from zcompile.planning.trace import GraphInfo
from zcompile.runtime.context import runtime_of
from zcompile.runtime.executor import make_handle
from zcompile.runtime.state import ShardedParam
from zcompile.sharding import buffers
from zcompile.sharding.module_state import model_of
from zcompile.tensor.call import sharded_in
from zcompile.tensor.extension import extension_of, inner_of
from zcompile.tensor.subclass import ShardedTensor, weight_of
from zcompile.transforms import products

# torch's cache key covers only Dynamo's graph, so a digest of these files is added to it. They decide what the graph is
# compiled to: they hold the passes and their imports, the operators with their fake kernels and derivatives, and the
# rules for tracing sharded tensors.
_SHAPES_GRAPHS = (
    "backend/*.py", "passes/*.py", "ops/*.py", "compat/*.py", "planning/*.py", "tensor/*.py", "transforms/*.py",
    "parallel/**/*.py", "encoded/*.py", "runtime/executor.py", "options.py",
)  # fmt: skip


def zero3(
    graph_module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs."""
    weights = [weight for value in inputs if (weight := weight_of(value))]
    watch_optimizers()
    try:
        _refuse_unsharded(graph_module.graph.find_nodes(op="placeholder"), inputs)
        for model in dict.fromkeys(weight.model for weight in weights):
            model.options.require_same(options or {})
        name = compiler_name(options or {}, weights, mode)
        if name == "inductor" and weights:
            compat.checks.require_toolchain(weights[0].comm.device)
    except (ShardingError, ValueError) as error:
        # Raise when the graph is called, since Dynamo can be set to suppress an error from the backend.
        return functools.partial(_raise, error)
    return compile_graph(graph_module, inputs, name, mode)


def compile_graph(
    graph_module: fx.GraphModule, inputs: Sequence[Any], name: str | None, mode: str | None
) -> Callable[..., Any]:
    """Compile a graph with the compiler `name`, or leave it uncompiled if `name` is None.

    A graph that cannot be scheduled runs eagerly, which is always correct.
    """
    if compat.dynamo.take_root_in_trace():
        one_of_each = {weight.model: place for place, value in enumerate(inputs) if (weight := weight_of(value))}
        compiled = compile_graph(graph_module, inputs, name, mode)
        return functools.partial(_after_buffers, compiled, list(one_of_each.values()))
    if unpacking.has_wrappers(inputs):
        graph_module, unpack = unpacking.unpacked(graph_module, inputs)
        compiled = compile_graph(graph_module, unpack(*inputs), name, mode)
        return lambda *args: compiled(*unpack(*args))
    places = [place for place, value in enumerate(inputs) if isinstance(inner_of(value), ShardedTensor)]
    weights = [weight for place in places if (weight := weight_of(inputs[place]))]
    if name is None:
        return _with_data_assignments(compat.dynamo.for_eager(graph_module)).forward
    where = GraphInfo(*compat.dynamo.describe_graph(graph_module))
    if len(weights) < len(places) or _needs_real_parameters(graph_module):
        forward = _with_data_assignments(compat.dynamo.for_eager(graph_module)).forward
        return functools.partial(
            eager.run, where.name, "it writes a weight, or takes or returns a view of one", forward
        )
    if any(weight.travels_in_float8 for weight in weights) and _reads_float8_weight_exactly(graph_module):
        reason = "it reads the weight of a Float8Linear outside that layer, where the weight must not be rounded"
        return functools.partial(eager.run, where.name, reason, compat.dynamo.for_eager(graph_module).forward)
    if regions.is_forked(graph_module):
        return functools.partial(regions.run_forked, where.name, compat.dynamo.for_eager(graph_module).forward)

    name = "aot_eager" if compat.dynamo.has_flex_attention_on_cpu(graph_module) else name
    buckets = min((weight.model.buckets for weight in weights), default=Buckets(0, 0, 0, 0))
    plan = Plan(buckets, fuses=name == "inductor", selective=any(weight.model.is_selective for weight in weights))
    if weights:
        announce(f"zcompile is compiling {where.name}. With an empty cache that can take a minute.")
    others = sorted(set(range(len(inputs))) - set(places))
    if not places and _is_one_operator(graph_module):
        return compat.dynamo.for_eager(graph_module).forward
    if not places:
        return _compile(graph_module, inputs, plan, name, mode)
    params = [inputs[place] for place in places]
    anchor = torch.zeros((), dtype=torch.float32, device=params[0].device)
    anchor.requires_grad_(any(param.requires_grad for param in params) and not torch.is_inference_mode_enabled())
    examples = [anchor, make_handle(weights)]
    described = [_describe(place, param) for place, param in zip(places, params)]
    marked = mark_parameters(graph_module, described, *map(compat.dynamo.fake_input, examples))
    compiled = _compile(marked, [*examples, *(inputs[place] for place in others)], plan, name, mode)
    if captured_outputs.thread.extra_results and compat.dynamo.is_whole_module_call(graph_module):
        compiled = late_weights.watch(compiled, graph_module, places)
    return functools.partial(
        _run,
        compiled,
        compat.dynamo.for_eager(graph_module).forward,
        where,
        plan.selective,
        places,
        others,
    )


def _after_buffers(compiled: Callable[..., Any], places: list[int], *args: Any) -> Any:
    """Sync buffers, and then run a graph that holds the start of a model's call.

    `places` has the position in `args` of one weight of each model.
    """
    for place in places:
        if weight := weight_of(args[place]):
            buffers.before_graph(weight.model)
    return compiled(*args)


def _describe(position: int, param: Tensor) -> Param:
    inner = inner_of(param)
    extension = extension_of(param)
    meta = inner.__tensor_flatten__()[1]
    rebuild = extension.rebuilder(param) if extension else None
    return Param(position, inner, meta.sum_dtype, param.requires_grad, rebuild)


def compile_with(model: nn.Module, options: Mapping[str, Any], arguments: dict[str, Any]) -> Any:
    """Call `torch.compile` on a sharded model, with the compiler that `options` name or else with the model's own.

    With `compiler=None` the result is the model itself.
    """
    sharded = model_of(model)
    default = sharded.options.compiler if sharded else "inductor"
    name = options.get("compiler", default)
    mode = arguments.get("mode") or "default"
    if name is None:
        return model
    if mode == "default":  # torch takes a mode or options, and never both.
        arguments = arguments | {"mode": None, "options": {"compiler": name}}
    elif (name, default) != ("inductor", "inductor"):
        raise ValueError(f"mode={mode!r} is Inductor's, and this model has another compiler.")
    return torch.compile(model, backend="zero3", **arguments)


def _run(
    compiled: Callable[..., Any],
    uncompiled: Callable[..., Any],
    where: GraphInfo,
    selective: bool,
    places: list[int],
    others: list[int],
    *args: Any,
) -> Any:
    """Run one compiled graph, with an anchor and a handle in place of the parameters at `places` among `args`."""
    params = [args[place] for place in places]
    weights: list[Any] = [(param if type(param) is ShardedTensor else inner_of(param))._weight for param in params]
    runtime = runtime_of(weights[0])
    weights[0].model.require_initialized()
    runtime.agreement.note_call()
    weights[0].model.grads.note_forward()
    if runtime.write_phase:
        return eager.run(where.name, "it is called while weights are being written", uncompiled, *args)
    if any(weight.comm is not runtime.comm for weight in weights):
        return eager.run(where.name, "its weights are sharded over different sets of ranks", uncompiled, *args)
    if _is_inside_a_leaf(weights):
        return eager.run(where.name, "it uses only a part of a leaf module, such as one expert", uncompiled, *args)
    eager.thread.accounted_for = True
    inputs = [args[place] for place in others]
    runtime.recorder.before_graph(inputs)
    with torch.enable_grad():  # The graph may switch gradients on for itself.
        anchor = Anchor.apply(*params)
    handle = make_handle(weights, where)
    try:
        with products.forward_pass(handle, runtime.recorder) if selective else contextlib.nullcontext():
            results = compiled(anchor, handle, *inputs)
    except Exception as error:
        runtime.recorder.after_graph(())
        # Report the exception first, since `end_pass` may wait for ranks that are waiting for this rank.
        runtime.meetings.note_exception(type(error).__name__)
        if not runtime.off_training_thread:
            runtime.agreement.end_pass()
        raise
    runtime.recorder.after_graph(results)
    return results


def _is_inside_a_leaf(weights: list[ShardedParam]) -> bool:
    """Say whether a graph lies inside a leaf module, as the graph of one expert does. Such a graph runs eagerly.

    That is so if the graph uses a leaf's weights, unless it uses all of them and a weight outside any leaf too. Ranks
    run such graphs on different experts, or different numbers of times, whereas the eager path gathers the leaf once.
    """
    leaves = {weight.group for weight in weights if weight.group.leaf}
    return bool(leaves) and not {weight for group in leaves for weight in group.weights} < set(weights)


def _compile(
    graph_module: fx.GraphModule, inputs: Sequence[Any], plan: Plan, name: str, mode: str | None
) -> Callable[..., Any]:
    def schedule(graph: fx.Graph) -> None:
        passes.schedule(graph, plan)

    def prepare(joint: fx.Graph) -> None:
        narrow_transfers(joint)
        from_weights = recompute_weights(joint)
        if plan.selective:
            recompute_cheap_operators(joint, from_weights)

    if name == "aot_eager":
        return compat.lowering.compile_aot_eager(graph_module, inputs, prepare, schedule)
    return compat.lowering.compile_inductor(
        graph_module,
        inputs,
        prepare,
        schedule,
        f"{_source_digest()} {plan} {[run.__name__ for run in passes.PASSES]}",
        mode,
        keeps_results=plan.selective,
    )


def compiler_name(options: dict[str, Any], weights: list[ShardedParam], mode: str | None) -> str | None:
    default = weights[0].model.options.compiler if weights else "inductor"
    if compat.lowering.uses_cuda_graphs(mode):
        raise ValueError(
            "The zero3 backend cannot run under CUDA graphs. Use mode='default' or 'max-autotune-no-cudagraphs'."
        )
    return checked(options).get("compiler", default)


def _refuse_unsharded(placeholders: list[fx.Node], inputs: Sequence[Any]) -> None:
    """Refuse a module's trainable parameter that is not sharded.

    A parameter outside any module is allowed, since PEFT makes such parameters as temporaries.
    """
    for node, value in zip(placeholders, inputs):
        is_unsharded = isinstance(value, nn.Parameter) and value.requires_grad and not weight_of(value)
        if is_unsharded and compat.dynamo.is_module_parameter(node):
            raise ShardingError(
                f"The zero3 backend met {compat.dynamo.source_name(node)}, a parameter that is not sharded, so it "
                "would train unsynchronized. Call zcompile.shard(model) before model.compile() or compiling a "
                'function, or use torch.compile(model, backend="zero3") and no other torch.compile of the model.'
            )


def _needs_real_parameters(graph_module: fx.GraphModule) -> bool:
    """Say whether the graph writes a weight or returns a view of one. Gathered copies would lose the write."""
    graph = graph_module.graph
    taken = sharded_in([inner_of(compat.dynamo.traced_value(node)) for node in graph.find_nodes(op="placeholder")])
    returned = sharded_in([inner_of(compat.dynamo.traced_value(node)) for node in graph.output_node().all_input_nodes])
    if sharded_in(map(inner_of, compat.subclasses.written_by_triton(graph_module))):
        return True
    return any(tensor._source.written for tensor in taken) or bool(returned)  # type: ignore[union-attr]


def _is_one_operator(graph_module: fx.GraphModule) -> bool:
    """Say whether the graph only reshapes or adds, once, as the remainder after a graph break often does.

    There is nothing to fuse in it, and calling it compiled takes the host several times as long.
    """
    calls = [node for node in graph_module.graph.nodes if node.op.startswith("call_")]
    return len(calls) == 1 and calls[0].target in ("reshape", "view", operator.add)


def _reads_float8_weight_exactly(graph_module: fx.GraphModule) -> bool:
    inputs = [inner_of(compat.dynamo.traced_value(node)) for node in graph_module.graph.find_nodes(op="placeholder")]
    sources: list[Any] = [tensor._source for tensor in sharded_in(inputs)]
    return any(source.meta.travels_in_float8 and source.is_read_exactly for source in sources)


def _with_data_assignments(graph_module: fx.GraphModule) -> fx.GraphModule:
    """Restore `weight.data = value`. Dynamo turns that into an operator on storage, which a sharded tensor lacks."""
    restored = compat.dynamo.copy_graph(graph_module)
    for node in restored.graph.nodes:
        if compat.dynamo.assigns_data(node) and isinstance(compat.dynamo.traced_value(node.args[0]), ShardedTensor):
            node.target = _assign_data
    restored.recompile()
    return restored


def _assign_data(tensor: Tensor, value: Tensor) -> Tensor:
    tensor.data = value
    return tensor


def _raise(error: Exception, *args: Any) -> Tensor:
    raise type(error)(*error.args)


@functools.cache
def _source_digest() -> str:
    """Return a digest of the source that shapes graphs. Code in torch's compile cache is valid only for that source."""
    package = Path(__file__).parents[1]
    files = sorted(file for pattern in _SHAPES_GRAPHS for file in package.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
