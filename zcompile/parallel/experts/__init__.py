"""This package implements `experts="exchange"`, which sends tokens to the experts in place of gathering the experts.

A layer's experts are stacked along the first dimension of its parameters, so a rank's local shards already are whole
experts. That rank is their *owner*. A *row* is one token's hidden state, on its way to one of the experts that the
router chose for it. The rank that has the token is the row's *sender*.

An owner keeps nothing from the forward pass. In the backward pass it gets the rows again, with the gradients of their
results, and recomputes. So no rank's backward pass depends on what another rank has run, and a sender whose peers are
elsewhere can always fetch the experts and do the same work alone.

- `layers.py` finds the layers, and wraps their `forward`. `adapters.py` does that for LoRA on them.
- `function.py` is the autograd function, which chooses between exchanging and working alone.
- `exchange.py` runs the collectives, in the rounds that `routing.py` works out.
- `kernel.py` runs the layer's own code on some of its experts.
"""
