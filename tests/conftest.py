import os
import re
from collections import defaultdict

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

from support import ranks


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive", action="store_true", help="run every case of `sampled` tests, and those marked `exhaustive`"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--exhaustive"):
        return
    cases = defaultdict(list)
    for item in items:
        cases[item.function].append(item)
    kept = {item for own in cases.values() for item in sample(own)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def sample(cases):
    """Of one test's cases. If it runs at all, it runs compiled at least once, and likewise eagerly."""
    usual = [case for case in cases if not case.get_closest_marker("exhaustive")]
    marker = cases[0].get_closest_marker("sampled")
    kept = usual[:: marker.args[0]] if marker else usual
    for compiled in (True, False) if kept else ():
        if all(is_compiled(case) != compiled for case in kept):
            lacking = [case for case in usual + cases * compiled if is_compiled(case) == compiled][:1]
            kept = kept[: -1 if lacking and len(kept) > 1 else None] + lacking
    return kept


def is_compiled(case):
    return bool(re.search("aot_eager|inductor", repr(getattr(case, "callspec", None) and case.callspec.params)))


def pytest_sessionfinish():
    ranks.close_pools()
