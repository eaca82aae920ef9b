"""This module groups weights into buckets by order of use, and gathers each bucket just before its first use."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import fx

from zcompile.ops import library
from zcompile.passes import markers
from zcompile.passes.nodes import add_call, add_copy, base, calls, nbytes, positions, readers, token_node, viewed
from zcompile.passes.plan import Plan
from zcompile.planning.buckets import Cutter


@dataclass
class _Bucket:
    first_use: fx.Node
    nbytes: int = 0
    # This maps each weight to its pairs of marker and reader.
    uses: dict[int, list[tuple[fx.Node, fx.Node]]] = field(default_factory=dict)


def place_gathers(graph: fx.Graph, plan: Plan) -> fx.Graph:
    found = calls(graph, markers.weight)
    for bucket in _buckets(graph, found, plan):
        _gather(graph, bucket)
    for marker in found:
        _erase_with_views(graph, marker)
    return graph


def _buckets(graph: fx.Graph, found: list[fx.Node], plan: Plan) -> list[_Bucket]:
    position = positions(graph)
    uses = [(marker, reader) for marker in found for reader in dict.fromkeys(readers(marker))]
    buckets: list[_Bucket] = []
    # This maps each gathered weight to its bucket, and to the bytes gathered up to its last use.
    gathered_in: dict[int, tuple[_Bucket, int]] = {}
    cutter = Cutter(plan.buckets.nbytes, capped=True, riders=True)
    total = 0
    for marker, reader in sorted(uses, key=lambda use: (position[use[1]], use[0].args[1])):
        index = marker.args[1]
        size = nbytes(marker)
        assert isinstance(index, int)
        if index in gathered_in and total - gathered_in[index][1] <= plan.buckets.reuse_distance:
            bucket = gathered_in[index][0]
        else:
            if cutter.add(size, apart=bool(buckets) and index in buckets[-1].uses):
                buckets.append(_Bucket(reader))
            bucket = buckets[-1]
            bucket.nbytes += size
            total += size
        bucket.uses.setdefault(index, []).append((marker, reader))
        gathered_in[index] = (bucket, total)
    return buckets


def _gather(graph: fx.Graph, bucket: _Bucket) -> None:
    examples = [uses[0][0] for uses in bucket.uses.values()]
    token = token_node(graph, examples[0].all_input_nodes[0])
    with graph.inserting_before(bucket.first_use):
        start = add_call(graph, library.allgather, (token, -1))
        wait = add_call(graph, library.wait, (token, -1))
        weights = [add_call(graph, library.take, (token, *marker.args[1:]), marker.meta["val"]) for marker in examples]
    start.meta.update(zcompile_indices=tuple(bucket.uses), zcompile_bytes=bucket.nbytes)
    wait.meta["zcompile_indices"] = tuple(bucket.uses)
    wait.meta["zcompile_dtypes"] = tuple(marker.meta["val"].dtype for marker in examples)
    for weight, uses in zip(weights, bucket.uses.values()):
        copies = {marker: weight for marker, _ in uses}
        for marker, reader in uses:
            for source in reader.all_input_nodes:
                if base(source) is marker:
                    reader.replace_input_with(source, _copy_views(graph, source, reader, copies))
            # A graph must not return the gathered weight itself, which may be reused after the graph. Inductor drops
            # the model's own `clone`, so add a copy here.
            if reader.op == "output":
                for source in [source for source in reader.all_input_nodes if base(source) is weight]:
                    with graph.inserting_before(reader):
                        reader.replace_input_with(source, add_copy(graph, source))


def _copy_views(graph: fx.Graph, node: fx.Node, reader: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
    """Repeat the chain of views that leads from a marker to `node`, starting from the gathered weight instead."""
    if node not in copies:
        source = viewed(node)
        assert source is not None
        _copy_views(graph, source, reader, copies)
        with graph.inserting_before(reader):
            copies[node] = graph.node_copy(node, lambda argument: copies.get(argument, argument))
    return copies[node]


def _erase_with_views(graph: fx.Graph, node: fx.Node) -> None:
    for user in list(node.users):
        _erase_with_views(graph, user)
    graph.erase_node(node)
