"""This module exchanges values through torch's store.

Unlike a collective, such an exchange can run on any thread, and can name the ranks that did not arrive.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from zcompile import compat
from zcompile.errors import PeerError, ranks

_PAGE = 32
_POLLS_PER_SECOND = 5000
_PROCESS = secrets.token_hex(8)


class Rendezvous:
    def __init__(self, members: tuple[int, ...], rank: int, timeout: float, store: dist.Store | None = None) -> None:
        """Meet the other `members` in `store`, which by default is that of the default process group."""
        self.members = members
        self.rank = rank
        self.timeout = timeout
        name = f"zcompile/{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
        root = dist.PrefixStore(name, compat.distributed.default_store() if store is None else store)
        self._overdue = False
        known = f"process/{_PROCESS}/{os.getpid()}/{rank}"
        attempt = int(root.get(known)) if root.check([known]) else (self._follow if rank else self._lead)(root)
        if not self._overdue:
            root.set(known, str(attempt))
        self.store = dist.PrefixStore(f"{attempt}/{root.add(f'{attempt}/meetings/{rank}', 1)}", root)
        self._addresses: dict[int, tuple[str, int]] = {}

    # torchrun keeps its store when it restarts a job, and its hosts may count restarts differently. So the first rank
    # numbers each *attempt*, and another rank accepts a number only after it has entered that attempt and the first
    # rank has then begun the attempt.

    def _lead(self, root: dist.Store) -> int:
        attempt = root.add("attempts", 1)
        others = len(self.members) - 1
        self._overdue = not self._poll(lambda: root.add(f"{attempt}/entered", 0) == others, None, self.timeout)
        root.set(f"{attempt}/begun", json.dumps(self._overdue))
        return attempt

    def _follow(self, root: dist.Store) -> int:
        attempt = 0
        entered = False

        def begun() -> bool:
            nonlocal attempt, entered
            if attempt != (attempt := root.add("attempts", 0)):
                entered = not root.check([f"{attempt}/begun"]) and root.add(f"{attempt}/entered/{self.rank}", 1) == 1
                root.add(f"{attempt}/entered", int(entered))
            return entered and root.check([f"{attempt}/begun"])

        if not (self._poll(begun, None, self.timeout) or (entered and self._poll(begun, None, self.timeout))):
            raise self._late(self.members[:1])
        self._overdue = json.loads(root.get(f"{attempt}/begun"))
        return attempt

    def all_gather_object(self, topic: str, value: Any, watch: Callable[[], None] | None = None) -> list[Any]:
        """Return every rank's value. The combined result stores equal values of consecutive ranks only once."""

        def runs(values: list[Any]) -> list[Any]:
            return [(value, len(list(run))) for value, run in itertools.groupby(values)]

        return [value for value, count in self.reduce(topic, value, runs, watch) for _ in range(count)]

    def reduce(
        self, topic: str, value: Any, combine: Callable[[list[Any]], Any], watch: Callable[[], None] | None = None,
        keep_values: bool = False,
    ) -> Any:  # fmt: skip
        """Return `combine` of all ranks' values. The first rank computes it, and each other rank polls a single key.

        `watch` is a function that raises if a rank is lost. If it is given, there is no deadline.

        The store outlives many exchanges, such as those of checkpoint saves, so the keys are deleted afterwards. Each
        rank deletes its own value unless `keep_values` is set, and the first rank deletes the shared keys.
        """
        store = self.store
        world = len(self.members)
        joined = f"{topic}/joined"
        store.set(f"{topic}/{self.rank}", json.dumps(value))
        store.add(f"{topic}/arrived", 1)
        if not self.rank:
            keys = [f"{topic}/{rank}" for rank in range(world)]
            self._poll(lambda: store.add(f"{topic}/arrived", 0) == world, watch, 1 if self._overdue else self.timeout)
            if store.check(keys):
                store.set(joined, json.dumps({"value": combine([*map(json.loads, store.multi_get(keys))])}))
            else:
                store.set(joined, json.dumps({"late": [n for n, k in zip(self.members, keys) if not store.check([k])]}))
        elif not self._poll(lambda: store.check([joined]), watch, self.timeout) and not (
            (store.check([f"{topic}/0"]) or store.check([joined]))
            and self._poll(lambda: store.check([joined]), watch, self.timeout)
        ):
            raise self._late(self.members[:1])
        outcome = json.loads(store.get(joined))
        if not keep_values:
            store.delete_key(f"{topic}/{self.rank}")
        # The first rank may host the store, so it must not exit, as it would on an error, before all ranks have read
        # the outcome.
        store.add(f"{topic}/read", 1)
        if not self.rank:
            readers = world - len(outcome.get("late", ()))
            all_read = self._poll(lambda: store.add(f"{topic}/read", 0) >= readers, None, min(self.timeout, 10))
            for name in ("arrived", "joined", "read") if all_read and readers == world else ():
                store.delete_key(f"{topic}/{name}")
        if "late" in outcome:
            raise self._late(outcome["late"])
        return outcome["value"]

    def publish(self, address: tuple[str, int]) -> None:
        """Publish this rank's address, and return once every rank's address can be looked up."""
        self.reduce("address", address, len, keep_values=True)

    def address_of(self, rank: int) -> tuple[str, int]:
        """Return a rank's address.

        Addresses are read a page at a time, since most ranks only ever need the address of their parent in the tree of
        ranks that `control/` builds.
        """
        if rank not in self._addresses:
            page = range(len(self.members))[rank - rank % _PAGE :][:_PAGE]
            found = self.store.multi_get([f"address/{peer}" for peer in page])
            self._addresses.update((peer, tuple(json.loads(text))) for peer, text in zip(page, found))
        return self._addresses[rank]

    def _poll(self, ready: Callable[[], bool], watch: Callable[[], None] | None, seconds: float) -> bool:
        """Poll until `ready`. A blocking wait would occupy the store's connection, which other threads share."""
        start = time.monotonic()
        longest = max(0.2, len(self.members) / _POLLS_PER_SECOND)
        while not ready():
            waited = time.monotonic() - start
            if watch:
                watch()
            elif waited > seconds:
                return False
            time.sleep(min(longest / 200 + waited / 10, longest))
        return True

    def _late(self, late: Sequence[int]) -> PeerError:
        return PeerError(
            f"Rank {self.members[self.rank]} is sharding a model, but {ranks(late)} did not do so within "
            f"{self.timeout:g} s. All ranks must shard the same models in the same order."
        )
