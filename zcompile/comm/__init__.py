"""This package moves plain tensors between ranks.

It knows nothing about parameters, and never asks whether the other ranks are ready.

- A *transport* starts collectives among some ranks. Each of its buffers has one row for each of those ranks.
- A *bucket* is several tensors that travel together, and a `Work` is a bucket in flight.
- The *data-parallel group* is all ranks that average gradients. On a hybrid mesh it has several *replicas*. A rank's
  *shard rank* is its number within its replica, and its *replicate group* is the ranks that hold the same shards.
- A *route* is the combination of transports that carries a model's gathers or its reductions. The options choose it.
- A rank's *neighbours* are a run of consecutive shard ranks that includes it, such as the ranks of its host.
- The *compute stream* is the stream that the model runs on. Transfers run on *side streams*.

Callers must have agreed first: all ranks start the same collectives in the same order, from the thread that trains.
Every buffer is allocated on the compute stream, and held until that stream has waited for its last use.
"""
