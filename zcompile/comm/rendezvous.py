"""An exchange through torch's store, which unlike a collective can say who is missing, and suits any thread."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from zcompile import compat
from zcompile.errors import PeerError, ranks


class Rendezvous:
    def __init__(self, members: tuple[int, ...], rank: int, timeout: float) -> None:
        self.members, self.rank, self.timeout = members, rank, timeout
        name = f"zcompile/{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
        number = compat.default_store().add(f"{name}/meetings/{rank}", 1)
        self.store = dist.PrefixStore(f"{name}/{number}", compat.default_store())

    def all_gather_object(self, topic: str, value: Any, watch: Callable[[], None] | None = None) -> list[Any]:
        """Every rank's value. With `watch`, which raises if a rank is lost, there is no deadline."""
        keys = [f"{topic}/{rank}" for rank in range(len(self.members))]
        self.store.set(keys[self.rank], json.dumps(value))
        start = time.monotonic()
        while not self.store.check(keys):
            waited = time.monotonic() - start
            if watch:
                watch()
            elif waited > self.timeout and (
                late := [n for n, key in zip(self.members, keys) if not self.store.check([key])]
            ):
                raise PeerError(
                    f"Rank {self.members[self.rank]} is sharding a model, but {ranks(late)} did not do so within "
                    f"{self.timeout:g} s. All ranks must shard the same models in the same order."
                )
            time.sleep(min(0.001 + waited / 10, 0.2))
        values = [json.loads(value) for value in self.store.multi_get(keys)]
        # The first rank may host the store, and must not leave, as it does on an error, before all have read it.
        self.store.add(f"{topic}/read", 1)
        deadline = time.monotonic() + min(self.timeout, 10)
        while not self.rank and self.store.add(f"{topic}/read", 0) < len(keys) and time.monotonic() < deadline:
            time.sleep(0.001)
        return values
