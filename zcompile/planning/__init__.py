"""This package makes decisions from numbers alone. It knows no sharded tensor and no rank, and never communicates.

- A *trace* is one recorded training step, as a list of events. A *plan* is the `Decisions` made from it: each
  weight's `ReshardPolicy`, which reductions are deferred, the prefetch depth, and each block's `Activations`.
- The *prefetch depth* is how many buckets of gathers, and how many of reductions, may be in flight.
  The *window* is that depth in bytes.
- The *reuse distance* is how many bytes of other weights may come between two uses that share one gather.
- The *floor* is the plan that needs least memory.

`buckets.py` and `schedule.py` hold the rules that the passes, the runtime and the simulation all follow.
"""
