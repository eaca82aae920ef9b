"""This package takes a gradient from autograd to `.grad`. `runtime/grad_state.py` lists its states on the way.

- `buckets.py` sends rank-local gradients to their owners, a bucket at a time. It waits only if too many buckets
  are in flight.
- `sync.py` is the *gradient sync*: the barrier that waits for all those transfers, and adds the averages to `.grad`.
- `access.py` decides what reading or assigning a `.grad` must do. The first read after a backward pass starts the sync.
- `aliases.py` and `partial.py` keep DDP's behavior for the plain tensors that such a read can return.
"""
