"""This package decides when weights and gradients move.

`context.py` joins its parts into one `Runtime` for each set of ranks.

- A `Shard` is one sharded value: a parameter's, a gradient's or optimizer state. Its *local shard* is this rank's part.
  An *unsharded* copy is the full value.
- A `ShardedParam`, called a *weight* in the code, is a parameter's state. It outlives any one `Shard`.
- A `ParamGroup` is the weights that the eager path moves together, usually one module's. A *leaf* is a group that
  moves whole even if a rank uses only part of it, such as a set of experts.
- The *eager path* is whatever runs outside a compiled graph.
- A *compute copy* is an unsharded copy that the model computes with. It is gathered in the *wire dtype*, and may be
  quantized.
- The *gradient sync* is the barrier, at the first read of a `.grad` or at a step, that completes all reductions.
- A *rank-local* gradient or value is unsharded, and may differ between the ranks, as under DDP.
- The *training thread* is the thread that takes part in collectives. Other threads read weights by peer fetches.

Shards and weights have the same ids on all ranks. No unsharded copy outlives a write to its shard. An averaged
gradient is never visible before the gradient sync has added every rank's contribution.
"""
