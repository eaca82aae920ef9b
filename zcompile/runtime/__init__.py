"""Decides when weights and gradients move. `context.py` joins its parts into one `Runtime` for each set of ranks.

- A `Shard` is one sharded value: a parameter's, a gradient's or optimizer state. Its *local shard* is this rank's run
  of rows. An *unsharded* copy is the whole value.
- A `ShardedParam`, called a *weight* in the code, is a parameter's state. It outlives any one value of it.
- A `ParamGroup` is the weights that the eager path moves together, usually one module's. A *leaf* is a group that
  moves whole even if a rank uses only part of it, such as a set of experts.
- The *eager path* is whatever runs outside a compiled graph.
- A *working* copy is one that the model computes with. It has the *wire dtype*, and may be quantized.
- The *fence* is the barrier, at the first read of a `.grad` or at a step, that completes all reductions.
- A rank's *own* gradient or value is a whole one that the other ranks do not share, as under DDP.

Shards and weights have the same ids on all ranks. No unsharded copy outlives a write to its shard. An averaged
gradient is never visible before the fence has added every rank's.
"""
