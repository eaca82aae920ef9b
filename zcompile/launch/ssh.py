"""This module starts each host's agent over ssh.

Each host's `Node` is sent through standard input, so no shell sees the script's arguments.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import shlex
import signal
import subprocess
import sys
import time

from zcompile.errors import ConfigError
from zcompile.launch.node import FAILURE_GRACE, Node, cause_among, status_of
from zcompile.stopping.signals import STOP_SIGNALS

_FAILED = 255  # ssh itself exits with this status when it fails.
_MARGIN_SECONDS = 10  # A host needs this long to kill its ranks and to exit, once their time is up.
_GRACE_SECONDS = FAILURE_GRACE + _MARGIN_SECONDS


@dataclasses.dataclass(frozen=True)
class Ssh:
    port: int | None
    activate: str | None  # The host's shell sources this script first.

    def _command(self, host: str, line: str) -> list[str]:
        # The keep-alive messages end the job even if a host dies without closing its connection.
        options = ["-T", "-o", "BatchMode=yes", "-o", "ServerAliveInterval=30"]
        return ["ssh", *options, *(["-p", str(self.port)] if self.port else []), "--", host, line]

    def address_of(self, host: str) -> str:
        """Ask a host for its address, since its name may be one that only ssh knows."""
        done = subprocess.run(
            self._command(host, "hostname -I"), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )
        if done.returncode == _FAILED:
            raise ConfigError(f"Cannot reach {host} by ssh without a password.")
        if done.returncode or not done.stdout.split():
            raise ConfigError(f"`hostname -I` gives no address on {host}. Pass --master_addr.")
        return done.stdout.strip().splitlines()[-1].split()[0]

    def run(self, nodes: dict[str, Node], least_hosts: int) -> int:
        """Run the job, which goes on while the first host and `least_hosts` hosts in all are left."""
        line = shlex.join(["exec", sys.executable, "-m", "zcompile.launch.node"])
        line = f". {shlex.quote(self.activate)} && {line}" if self.activate else line
        connections: dict[str, subprocess.Popen[bytes]] = {}
        received: list[int] = []
        # Handle these signals even if a shell's `&` has set them to be ignored, as torchrun does.
        signal.signal(signal.SIGINT, lambda number, _: sys.exit(128 + number))
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, _: received.append(number))
        try:
            # Each ssh process gets its own session, so that Ctrl-C does not kill it before the ranks have ended.
            for host in nodes:
                command = self._command(host, line)
                connections[host] = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
            for host, connection in connections.items():
                _send(connection, json.dumps(dataclasses.asdict(nodes[host])))
            has_succeeded = _watch(connections, least_hosts, received)
            if received:
                _pass_on(list(connections.values()), received, next(iter(nodes.values())).shutdown_timeout)
        finally:
            statuses = _stop(list(connections.values()))
        if received:
            return 128 + received[0]
        return 0 if has_succeeded else cause_among(statuses)


def _send(connection: subprocess.Popen[bytes], line: str) -> None:
    assert connection.stdin
    with contextlib.suppress(BrokenPipeError):  # ssh has then ended, and its status says why.
        connection.stdin.write(f"{line}\n".encode())


def _watch(connections: dict[str, subprocess.Popen[bytes]], least_hosts: int, received: list[int]) -> bool:
    """Wait until the job ends or a signal is `received`, and say whether the job succeeded."""
    lost: set[str] = set()
    while not received:
        codes = {host: connection.poll() for host, connection in connections.items()}
        for host in [host for host, code in codes.items() if code and host not in lost]:
            lost.add(host)
            if codes[host] == _FAILED:
                print(f"zcompile launch: ssh to {host} failed, or a rank there ended with status 255.", file=sys.stderr)
        if next(iter(connections)) in lost or len(connections) - len(lost) < least_hosts:
            return False
        if None not in codes.values():
            return True
        time.sleep(0.1)
    return False


def _pass_on(connections: list[subprocess.Popen[bytes]], received: list[int], seconds: int) -> None:
    """Pass each signal on to every host, and wait for all of them, since one may finish saving before another."""
    deadline = time.monotonic() + seconds + _MARGIN_SECONDS
    passed = 0
    while any(connection.poll() is None for connection in connections) and time.monotonic() < deadline:
        for number in received[passed:]:
            passed += 1
            for connection in connections:
                _send(connection, signal.Signals(number).name)
        time.sleep(0.1)


def _stop(connections: list[subprocess.Popen[bytes]]) -> list[int]:
    """Ask each host to stop by closing its standard input, and return the exit statuses of the ssh processes.

    A process that is still running after `_GRACE_SECONDS` is killed, and its status is left out. The hosts that had
    ended by themselves come first, since the status of another may only say how it was stopped.
    """
    connections = sorted(connections, key=lambda connection: connection.poll() is None)
    for connection in connections:
        assert connection.stdin
        connection.stdin.close()
    deadline = time.monotonic() + _GRACE_SECONDS
    statuses = []
    for connection in connections:
        try:
            statuses.append(status_of(connection.wait(max(deadline - time.monotonic(), 0))))
        except subprocess.TimeoutExpired:
            connection.kill()
    return statuses
