"""The counts of the modelled-GPU benchmark, on a small model. Its times are modelled, and no test asserts one."""

import pytest
from modelled.jobs import MODELS, Job
from modelled.logs import logs_of
from modelled.replay import CLUSTERS, count, link_seconds, sent_bytes
from support import gpus, standin
from support.gpus import needs

pytestmark = [
    pytest.mark.skipif(gpus.REAL or not standin.is_possible(), reason="needs the stand-in"),
    needs("triton"),
    pytest.mark.rotated(4),
]
SIZES = MODELS["small"][1]
LAYERS, HIDDEN = SIZES["num_hidden_layers"], SIZES["hidden_size"]
BLOCK = HIDDEN * (2 + HIDDEN * 2 + HIDDEN // 2 + 3 * SIZES["intermediate_size"])
ELEMENTS = LAYERS * BLOCK + HIDDEN * (1 + 2 * SIZES["vocab_size"])
OURS = Job("zcompile", 1024, model="small")
JOBS = {
    "ours": OURS,
    "fsdp2": OURS._replace(system="fsdp2-tuned"),
    "least": OURS._replace(system="zcompile-min"),
    "hosts": OURS._replace(cluster="100gbit"),
    "accumulating": OURS._replace(micro_batches=2),
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    found = logs_of(JOBS.values(), tmp_path_factory.mktemp("logs"))
    return {name: found[job] for name, job in JOBS.items()}


def collectives(log, op):
    return [entry for entry in log if entry["kind"] == "collective" and entry["op"] == op]


def whole_bytes(log, op):
    return pytest.approx(sum(entry["bytes"] for entry in collectives(log, op)), rel=1e-3)


def test_each_weight_and_gradient_travels_once_in_16_bits(logs):
    assert whole_bytes(logs["ours"], "all_gather") == 2 * ELEMENTS
    assert whole_bytes(logs["ours"], "all_to_all") == 2 * ELEMENTS
    assert whole_bytes(logs["fsdp2"], "reduce_scatter") == 4 * ELEMENTS
    assert not collectives(logs["ours"], "reduce_scatter")


def test_a_block_takes_two_launches_or_at_the_least_budget_three(logs):
    assert count(logs["ours"]).collectives <= 2 * LAYERS + 6
    assert count(logs["least"]).collectives <= 3 * LAYERS + 6
    assert count(logs["ours"])[-2:] == (1, 6)  # transformers waits for the device once, and ranks agree six times.


def test_it_copies_less_than_fsdp2_in_no_more_memory(logs):
    ours, theirs, least = (count(logs[name]) for name in ("ours", "fsdp2", "least"))
    assert ours.copied_bytes < theirs.copied_bytes / 3
    assert not [entry for entry in logs["ours"] if (entry.get("mover") or "").startswith("a cast")]
    assert least.peak_bytes < ours.peak_bytes <= 1.02 * theirs.peak_bytes


def test_the_last_steps_gradients_are_freed_before_the_first_gather(logs):
    first = collectives(logs["ours"], "all_gather")[0]
    assert first["live"] - first["bytes"] == pytest.approx(3 * 4 * ELEMENTS / 8, rel=0.01)  # weights and two moments


def test_only_float32_sums_of_whole_hosts_cross_between_hosts(logs):
    assert {tuple(entry["ranks"]) for entry in collectives(logs["hosts"], "all_to_all")} == {tuple(range(8))}
    assert {tuple(entry["ranks"]) for entry in collectives(logs["hosts"], "reduce_scatter")} == {tuple(range(0, 64, 8))}
    assert whole_bytes(logs["hosts"], "reduce_scatter") == 4 * ELEMENTS / 8


def test_on_nvlink_no_gradient_is_deferred_for_a_later_micro_batch(logs):
    assert whole_bytes(logs["accumulating"], "all_to_all") == 2 * 2 * ELEMENTS
    assert not [entry for entry in logs["accumulating"] if "grad_state.py" in (entry.get("mover") or "")]


def test_groups_that_run_side_by_side_share_a_hosts_link():
    cluster = CLUSTERS["100gbit"]
    ring = {"op": "all_gather", "bytes": 2**30, "messages": 1, "ranks": range(64)}
    counterparts = ring | {"ranks": range(0, 64, 8)}
    for entry, crossings, levels in ((ring, 1, 2), (counterparts, 8, 1)):
        seconds = link_seconds(entry, cluster)
        crossed = (seconds["between hosts"] - cluster.between_hosts.latency) * cluster.between_hosts.bandwidth
        assert len(seconds) == levels and crossed == pytest.approx(crossings * sent_bytes(entry))
