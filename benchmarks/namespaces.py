"""Two hosts made of network namespaces, joined by one link. It needs Linux, `unshare`, `nsenter`, `ip` and `tc`."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator

import psutil

INTERFACE = "link0"
_AS_ROOT = ["--user", "--preserve-credentials"] if os.geteuid() else []


class Hosts:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack, self._holders, self._port = stack, [], 29500
        self._hold(["unshare", "--net", *(["--map-root-user"] if _AS_ROOT else [])])
        self._hold([*self.inside(0), "unshare", "--net"])
        self.run(0, f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {self._holders[1].pid}")
        for host in (0, 1):
            self.run(host, f"ip addr add 10.0.0.{host + 1}/24 dev {INTERFACE}; ip link set lo up")
            self.run(host, f"ip link set {INTERFACE} up")

    def _hold(self, command: list[str]) -> None:
        """A namespace lasts as long as a process in it, and this one as long as its input is open."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holders.append(self._stack.enter_context(subprocess.Popen([*command, "sh", "-c", "echo; cat"], **pipes)))
        if not self._holders[-1].stdout.readline():
            raise OSError("cannot make a network namespace")

    def inside(self, host: int) -> list[str]:
        return ["nsenter", f"--target={self._holders[host].pid}", "--net", *_AS_ROOT]

    def run(self, host: int, script: str) -> None:
        subprocess.run([*self.inside(host), "sh", "-ec", script], check=True)

    def limit(self, rate: str) -> None:
        for host in (0, 1):
            self.run(host, f"tc qdisc replace dev {INTERFACE} root tbf rate {rate} burst 1mb latency 200ms")

    def torchrun(self, ranks: int, job: list[str], **popen: object) -> list[subprocess.Popen]:
        """Start `ranks` ranks on each host."""
        self._port += 1
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=10.0.0.1", f"--master-port={self._port}"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        launchers = []
        for host in (0, 1):
            arguments = [*self.inside(host), *command, f"--node-rank={host}", *job]
            launchers.append(subprocess.Popen(arguments, env=environment, text=True, **popen))
            self._stack.callback(_end, launchers[-1])
        return launchers


def _end(launcher: subprocess.Popen) -> None:
    if launcher.poll() is None:
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.wait()


@contextlib.contextmanager
def two_hosts() -> Iterator[Hosts]:
    with contextlib.ExitStack() as stack:
        yield Hosts(stack)


def can_make_namespaces() -> bool:
    probe = ["unshare", "--net", "--map-root-user", "ip", "link", "add", "type", "veth"]
    return (
        all(map(shutil.which, ("unshare", "nsenter", "ip")))
        and not subprocess.run(probe, capture_output=True).returncode
    )
