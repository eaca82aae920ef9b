"""This package adds sequence parallelism to Hugging Face models, by the method of DeepSpeed Ulysses.

- A *group* is neighbouring ranks that get the same batch. Each runs the blocks on its *slice* of the tokens.
- The *stack* is the list of the text model's blocks, and the *backbone* is the model that loops over it.
- Around attention, an *exchange* trades a slice of all heads for all tokens of some heads, and back.
- A *mixer* is any other layer that mixes tokens. It runs on the whole sequence.

Only the blocks, the norm after them and a language model's head see slices. All other code sees the full sequence on
each rank, so masks, positions and pooling are unchanged. Each collective's backward is its true adjoint. So the sum of
a group's rank-local gradients is the group's size times the gradient without splitting, and the usual mean over all
ranks gives the right result.
"""
