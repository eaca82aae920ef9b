"""Two hosts made of network namespaces, under torchrun."""

import re
import subprocess
import time

import pytest
from namespaces import INTERFACE, can_make_namespaces, two_hosts
from support.ranks import SECONDS, TESTS


@pytest.mark.rotated(4)
@pytest.mark.skipif(not can_make_namespaces(), reason="needs network namespaces")
def test_a_cut_link_is_named_on_both_hosts_and_a_restart_resumes(tmp_path):
    job, pipes = (
        [str(TESTS / "support" / "resuming.py"), str(tmp_path)],
        {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT},
    )
    with two_hosts() as hosts:
        launchers = hosts.torchrun(1, job, **pipes)
        while not (tmp_path / "midway").exists():
            assert launchers[0].poll() is None, launchers[0].stdout.read()
            time.sleep(0.05)
        time.sleep(0.5)
        hosts.run(1, f"ip link set {INTERFACE} down")
        (tmp_path / "cut").touch()
        for host, launcher in enumerate(launchers):
            output = launcher.communicate(timeout=SECONDS)[0]
            assert re.search(f"PeerError: Rank {host} was waiting for .* but rank {1 - host} ", output), output
        hosts.run(1, f"ip link set {INTERFACE} up")
        for launcher in hosts.torchrun(1, job, **pipes):
            output = launcher.communicate(timeout=SECONDS)[0]
            assert launcher.returncode == 0 and "starting at step 2" in output, output
    assert (tmp_path / "checkpoint-000004").exists()
