import os
from collections import Counter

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
    seen, left_out = Counter(), []
    for item in () if config.getoption("--exhaustive") else items:
        if item.get_closest_marker("exhaustive"):
            left_out.append(item)
        elif marker := item.get_closest_marker("sampled"):
            left_out += [item] * (seen[item.function] % marker.args[0] != 0)
            seen[item.function] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_sessionfinish():
    ranks.close_pools()
