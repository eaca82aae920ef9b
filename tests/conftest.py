import os
import re
import zlib
from collections import defaultdict

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

from support import ranks
from support.s3 import bucket, s3_endpoint  # noqa: F401  (These are fixtures.)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case of every test, however it is marked")
    parser.addoption("--unrotated", action="store_true", help="run all the tests that are marked `rotated`")
    parser.addoption("--turn", type=int, default=turn_of_source(), help="the turn of the rotation to run")


def turn_of_source():
    """Any change to the source gives another turn. Unlike a commit's hash, this survives a rebase, and needs no git."""
    files = sorted(ranks.TESTS.parent.glob("zcompile/**/*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in files))


def pytest_report_header(config):
    return f"To repeat this sample of the slow tests, pass --turn={config.getoption('--turn')}."


def pytest_collection_modifyitems(config, items):
    """A test that the command line names, by its id or with `-k`, does not wait for its turn."""
    if config.getoption("--exhaustive"):
        return
    is_named = config.getoption("keyword") or any("::" in argument for argument in config.args)
    rotates = not (is_named or config.getoption("--unrotated"))
    cases = defaultdict(list)
    for item in items:
        cases[item.function].append(item)
    kept = set()
    for function, own in cases.items():
        # The tests of a marked module share a fixture, so they take their turn together.
        node, rotated = next(own[0].iter_markers_with_node("rotated"), (None, None))
        name = node.name if isinstance(node, pytest.Module) else function.__name__
        turn = config.getoption("--turn") + zlib.crc32(name.encode())
        turn, waiting = divmod(turn, rotated.args[0] if rotated else 1)
        if not (waiting and rotates):
            kept.update(sample(own, turn))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def sample(cases, turn):
    """Choose among one test's cases. If it runs at all, it runs compiled at least once, and likewise eagerly."""
    usual = [case for case in cases if not case.get_closest_marker("exhaustive")]
    if usual and (marker := cases[0].get_closest_marker("sampled")):
        first = turn % len(usual)
        usual = usual[first:] + usual[:first]
        kept = usual[:: marker.args[0]]
    else:
        kept = usual
    for compiled in (True, False) if kept else ():
        if all(is_compiled(case) != compiled for case in kept):
            lacking = [case for case in usual + cases * compiled if is_compiled(case) == compiled][:1]
            kept = kept[: -1 if lacking and len(kept) > 1 else None] + lacking
    return kept


def is_compiled(case):
    return bool(re.search("aot_eager|inductor", repr(getattr(case, "callspec", None) and case.callspec.params)))


def pytest_sessionfinish():
    ranks.close_pools()
