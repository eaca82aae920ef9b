"""This package moves plain tensors between ranks.

It knows no parameter, and never asks whether the other ranks are ready.

- A *transport* starts collectives among some ranks. Each of its buffers has one row for each of them.
- A *bucket* is several tensors that travel together, and a `Work` is a bucket in flight.
- The *data-parallel group* is all ranks that average gradients. On a hybrid mesh it has several *replicas*. A rank's
  *shard rank* is its number within its replica, and its *replicate group* is the ranks that hold the same shards.
- A *route* is the transports that a model's options compose for its gathers or its reductions.

Callers must have agreed first: all ranks start the same collectives in the same order, from the thread that trains.
Every buffer is allocated on the compute stream, and held until that stream has waited for its last use.
"""
