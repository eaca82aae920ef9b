"""Chooses the address on which peers reach this rank."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Callable

import psutil


def own_address(one_host: bool, on_gpu: bool) -> str:
    """A job on GPUs follows NCCL's choice of interface, unless gloo's is set."""
    if name := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        if addresses := _addresses(name.__eq__):
            return addresses[0]
        raise ValueError(f"GLOO_SOCKET_IFNAME names the interface {name!r}, which has no address on this host.")
    if one_host:
        return "127.0.0.1"
    if on_gpu and (patterns := os.environ.get("NCCL_SOCKET_IFNAME")):
        addresses = _addresses(_nccl_filter(patterns))
        if not addresses:
            raise ValueError(f"NCCL_SOCKET_IFNAME={patterns} matches no interface that has an address on this host.")
        # A pattern such as "^docker" leaves several, of which some lead nowhere.
        remote = [address for address in addresses if not ipaddress.ip_address(address).is_loopback]
        if len(remote) > 1 and (routed := _routed()) in remote:
            return routed
        return (remote or addresses)[0]
    return _routed()


def _nccl_filter(patterns: str) -> Callable[[str], bool]:
    """A list of prefixes. A leading ^ excludes them, and = makes them whole names."""
    excluded, listed = patterns.startswith("^"), patterns.removeprefix("^")
    names = tuple(filter(None, listed.removeprefix("=").split(",")))
    return lambda name: (name in names if listed.startswith("=") else name.startswith(names)) != excluded


def _addresses(wanted: Callable[[str], bool]) -> list[str]:
    """IPv4 first."""
    found = [address for name, addresses in psutil.net_if_addrs().items() if wanted(name) for address in addresses]
    return [item.address for family in (socket.AF_INET, socket.AF_INET6) for item in found if item.family == family]


def _routed() -> str:
    """The address from which this host reaches the first rank's."""
    target = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, kind, _, _, destination = socket.getaddrinfo(target, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)  # picks the route and sends nothing
        return probe.getsockname()[0]
