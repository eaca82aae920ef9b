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
from zcompile.launch.node import Node, cause_among, status_of

_FAILED = 255  # ssh itself exits with this status when it fails.
_GRACE_SECONDS = 40  # torchrun gives a rank 30 seconds before it kills it.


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

    def run(self, nodes: dict[str, Node]) -> int:
        line = shlex.join(["exec", sys.executable, "-m", "zcompile.launch.node"])
        line = f". {shlex.quote(self.activate)} && {line}" if self.activate else line
        connections: dict[str, subprocess.Popen[bytes]] = {}
        # Handle these signals even if a shell's `&` has set them to be ignored, as torchrun does.
        for ending in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
        try:
            # Each ssh process gets its own session, so that Ctrl-C does not kill it before the ranks have ended.
            for host in nodes:
                command = self._command(host, line)
                connections[host] = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
            for host, connection in connections.items():
                assert connection.stdin
                with contextlib.suppress(BrokenPipeError):  # ssh has then failed, and its status says so.
                    connection.stdin.write(json.dumps(dataclasses.asdict(nodes[host])).encode() + b"\n")
            while not any(codes := [each.poll() for each in connections.values()]) and None in codes:
                time.sleep(0.1)
            for host in (host for host, code in zip(connections, codes) if code == _FAILED):
                print(f"zcompile launch: ssh to {host} failed, or a rank there ended with status 255.", file=sys.stderr)
        finally:
            statuses = _stop(list(connections.values()))
        return cause_among(statuses)


def _stop(connections: list[subprocess.Popen[bytes]]) -> list[int]:
    """Ask each host to stop by closing its standard input, and return the exit statuses of the ssh processes.

    A process that is still running after `_GRACE_SECONDS` is killed, and its status is left out.
    """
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
