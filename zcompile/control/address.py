"""This module chooses the address on which peers reach this rank."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Callable

import psutil


def own_address(one_host: bool, on_gpu: bool) -> str:
    """Return this rank's address.

    GLOO_SOCKET_IFNAME chooses the interface if it is set. Otherwise a job on one host uses the loopback address, and a
    job on the GPUs of several hosts follows NCCL_SOCKET_IFNAME.
    """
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
        # A pattern such as "^docker" leaves several interfaces, and peers cannot reach some of them.
        remote = [address for address in addresses if not ipaddress.ip_address(address).is_loopback]
        if len(remote) > 1 and (routed := _routed()) in remote:
            return routed
        return (remote or addresses)[0]
    routed = _routed()
    # Debian maps a host's own name to 127.0.1.1, so on the first host the route to that name leads nowhere.
    return next(iter(_outward_addresses()), routed) if ipaddress.ip_address(routed).is_loopback else routed


def _outward_addresses() -> list[str]:
    """Return this host's addresses in NCCL's order: InfiniBand first, and no container or VM bridges."""
    down = {name for name, stats in psutil.net_if_stats().items() if not stats.isup}
    found = _addresses(lambda name: name not in down and name.startswith("ib"))
    found += _addresses(lambda name: name not in down and not name.startswith(("docker", "virbr", "br-", "lo")))
    parsed = {address: ipaddress.ip_address(address) for address in found}
    return [address for address, kind in parsed.items() if not (kind.is_loopback or kind.is_link_local)]


def _nccl_filter(patterns: str) -> Callable[[str], bool]:
    """Parse NCCL's list of interface prefixes. A leading ^ excludes them, and = requires exact names."""
    excluded = patterns.startswith("^")
    listed = patterns.removeprefix("^")
    names = tuple(filter(None, listed.removeprefix("=").split(",")))
    return lambda name: (name in names if listed.startswith("=") else name.startswith(names)) != excluded


def _addresses(wanted: Callable[[str], bool]) -> list[str]:
    """Return the addresses of the `wanted` interfaces, IPv4 first."""
    found = [address for name, addresses in psutil.net_if_addrs().items() if wanted(name) for address in addresses]
    return [item.address for family in (socket.AF_INET, socket.AF_INET6) for item in found if item.family == family]


def _routed() -> str:
    """Return the address from which this host reaches the first rank's host."""
    target = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, kind, _, _, destination = socket.getaddrinfo(target, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)  # Connecting a datagram socket picks the route and sends nothing.
        return probe.getsockname()[0]
