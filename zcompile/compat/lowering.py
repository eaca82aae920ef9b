"""This module wraps private parts of AOTAutograd and Inductor."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
import torch._dynamo
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry as flop_registry

GraphPass = Callable[[fx.Graph], None]


def expression(size: torch.SymInt) -> Any:
    return size.node.expr


def present_value(size: torch.SymInt, part: Any = None) -> float:
    """Return the value of `size`, or of a `part` of its expression, in the call being compiled.

    Unknown sizes count as 1.
    """
    known = (expression(size) if part is None else part).xreplace(size.node.shape_env.backed_var_to_val)
    return float(known.xreplace(dict.fromkeys(known.free_symbols, sympy.S.One)))


def without_guards() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which reading symbolic sizes adds no guards to the compiled code."""
    context = torch._guards.TracingContext.try_get()
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    return shapes.suppress_guards() if shapes else contextlib.nullcontext()


def is_tangent(node: fx.Node) -> bool:
    """Say whether `node` is a gradient that a backward graph takes as input."""
    return node.op == "placeholder" and node.name.startswith("tangents")


def inputs_without_gradients(joint: fx.Graph) -> set[fx.Node]:
    """Return the inputs that get no gradient, such as buffers.

    A joint graph's values do not say if they require grad.
    """
    output = joint.output_node()
    results = zip(torch.utils._pytree.tree_leaves(output.args), output.meta["desc"], strict=True)
    differentiated = {getattr(described, "grad_of", None) for result, described in results if result is not None}
    inputs = (node for node in joint.find_nodes(op="placeholder") if not is_tangent(node))
    return {node for node in inputs if node.meta["desc"] not in differentiated}


def force_recompute(node: fx.Node) -> None:
    node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_RECOMPUTE
    # The partitioner saves a node whose user belongs to a later checkpointed region, so put this node in the last
    # possible region.
    node.meta["ac_graph_id"] = sys.maxsize


def traced_function(node: fx.Node) -> str:
    """Return the name of the function or method in Dynamo's graph that `node` came from."""
    stack = node.meta.get("source_fn_stack") or [("", "")]
    return getattr(stack[-1][1], "__name__", stack[-1][1])


def is_in_checkpoint(node: fx.Node) -> bool:
    return node.meta.get("ac_graph_id", sys.maxsize) != sys.maxsize


def compile_aot_eager(
    graph_module: fx.GraphModule, inputs: Sequence[Any], joint_pass: GraphPass, split_pass: GraphPass
) -> Callable[..., Any]:
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        joint_pass(joint.graph)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    def compile_one(part: fx.GraphModule, example: list[Tensor]) -> Any:
        split_pass(part.graph)
        return _boxed(part)

    def compile_inference(inference: fx.GraphModule, example: list[Tensor]) -> Any:
        joint_pass(inference.graph)
        return compile_one(inference, example)

    backend = aot_autograd(
        fw_compiler=compile_one,
        inference_compiler=compile_inference,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with _backward_outside_autocast():
        return backend(graph_module, inputs)


def _backward_outside_autocast() -> Any:
    """Run backward outside autocast, as eager code does.

    By default, AOTAutograd traces backward under the forward pass's autocast, which also rounds the backward of the
    parts that ran in float32.
    """
    from torch._functorch import config

    return config.patch(backward_pass_autocast="off")


def _boxed(graph_module: fx.GraphModule) -> Callable[..., Any]:
    """Make a graph take its inputs as one list and empty it, so that each input is freed after its last use."""
    graph_module.graph.set_codegen(fx.graph._BoxedCodeGen())
    graph_module.recompile()

    def run(inputs: list[Any]) -> Any:
        return graph_module.forward(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def compile_kernel(function: Callable[..., Any], examples: Sequence[Tensor]) -> Callable[..., Any]:
    """Compile `function` now, for inputs with any first dimension of 2 or more.

    The result does not involve Dynamo, so any thread may call it.
    """
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    mode = FakeTensorMode(shape_env=ShapeEnv())
    rows: Any = StatelessSymbolicContext([DimDynamic.DUCK, DimDynamic.STATIC])
    fakes = [mode.from_tensor(example, symbolic_context=rows) for example in examples]
    with mode:
        graph = make_fx(lambda *args: function(*args))(*fakes)
    return compile_fx(graph, fakes)  # type: ignore[return-value]


def uses_cuda_graphs(mode: str | None) -> bool:
    from torch._inductor import config, list_mode_options

    return list_mode_options(mode or "default").get("triton.cudagraphs", config.triton.cudagraphs)


def compile_inductor(
    graph_module: fx.GraphModule,
    inputs: Sequence[Any],
    joint_pass: GraphPass,
    split_pass: GraphPass,
    identity: str,
    mode: str | None,
    keeps_results: bool,
) -> Callable[..., Any]:
    """Compile with Inductor, running our passes after the user's own.

    `identity` stands for our passes in the compile cache's keys. Set `keeps_results` if an operator keeps its results
    after the graph has returned. No kernel then writes its result over one of its inputs.
    """
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.utils import get_donated_idxs

    class Appended(CustomGraphPass):
        def __init__(self, theirs: Any, ours: GraphPass) -> None:
            self.theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else []
            self.ours = ours

        def __call__(self, graph: fx.Graph) -> None:
            for run in (*self.theirs, self.ours):
                run(graph)

        def uuid(self) -> Any:
            known = [run.uuid() if isinstance(run, CustomGraphPass) else None for run in self.theirs]
            # torch's key leaves out which saved tensors a backward graph may overwrite. Unless the key has their
            # indices, a graph that overwrites them would be reused under retain_graph, and spoil the second backward.
            return None if None in known else (identity, *known, repr(get_donated_idxs()))

    patches = {
        **list_mode_options(mode or "default"),
        "joint_custom_post_pass": Appended(config.joint_custom_post_pass, joint_pass),
        "post_grad_custom_post_pass": Appended(config.post_grad_custom_post_pass, split_pass),
        # A gradient is sent without being copied, and a retained weight outlives the graph. So
        # Inductor must not write into either after its last use in the graph.
        "allow_buffer_reuse": False,
        "memory_planning": False,
        "reorder_for_peak_memory": False,
        **({"inplace_buffers": False} if keeps_results else {}),
    }
    with _backward_outside_autocast():
        return compile_fx(graph_module, inputs, config_patches=patches)  # type: ignore[return-value]
