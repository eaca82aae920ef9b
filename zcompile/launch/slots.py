"""This module chooses hosts, and the slots on each. A slot is a GPU, and takes one rank."""

from __future__ import annotations

import re

from zcompile.errors import ConfigError


def choose(
    hosts: dict[str, int], include: str, exclude: str, num_nodes: int | None, num_gpus: int | None
) -> dict[str, list[int]]:
    if (include and exclude) or ((include or exclude) and (num_nodes or num_gpus)):
        raise ConfigError("Give --include, or --exclude, or --num_nodes and --num_gpus, but no two of those.")
    slots = {host: list(range(count)) for host, count in hosts.items()}
    if include:
        named = _named("--include", include, slots)
        slots = {host: named.get(host, []) for host in slots}
    elif exclude:
        named = _named("--exclude", exclude, slots)
        slots = {
            host: [slot for slot in host_slots if slot not in named.get(host, [])] for host, host_slots in slots.items()
        }
    left = [(host, host_slots) for host, host_slots in slots.items() if host_slots]
    if not left:
        raise ConfigError("No slot is left to run on.")
    if num_nodes and num_nodes > len(left):
        raise ConfigError(f"--num_nodes is {num_nodes}, but the hosts number {len(left)}. List them in a --hostfile.")
    for host, host_slots in left[:num_nodes]:
        if num_gpus and num_gpus > len(host_slots):
            raise ConfigError(f"--num_gpus is {num_gpus}, but {host} has only {len(host_slots)}.")
    return {host: host_slots[:num_gpus] for host, host_slots in left[:num_nodes]}


def _named(flag: str, text: str, slots: dict[str, list[int]]) -> dict[str, list[int]]:
    named: dict[str, list[int]] = {}
    for part in text.split("@"):
        if not (found := re.fullmatch(r"([^:]+)(?::([0-9]+(?:,[0-9]+)*))?", part)):
            raise ConfigError(f"{flag} has {part!r}, which is not of the form HOST or HOST:0,1.")
        if (host := found[1]) not in slots:
            raise ConfigError(f"{flag} names {host}, which is not among the hosts.")
        host_slots = [int(slot) for slot in found[2].split(",")] if found[2] else slots[host]
        if missing := [slot for slot in host_slots if slot not in slots[host]]:
            raise ConfigError(f"{flag} names slot {missing[0]} of {host}, which has only {len(slots[host])}.")
        named[host] = list(dict.fromkeys([*named.get(host, []), *host_slots]))
    return named
