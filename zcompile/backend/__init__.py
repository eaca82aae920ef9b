"""This package is the "zero3" backend of `torch.compile`. It joins Dynamo's graphs to the passes and the runtime.

A compiled graph never sees a parameter. It takes two inputs in their place:

- The *handle* is a tensor that names the parameters of one call.
- The *anchor* is a scalar that autograd links to them.

So a graph is the same on every rank and for every equal block. A *region* is a module that is compiled separately, so
that equal blocks share one graph. Compiling never communicates, and a graph that cannot be scheduled runs eagerly.

Importing this package registers the backend.
"""

from zcompile.backend import autoshard, other_backends
from zcompile.backend.compile import zero3 as zero3
from zcompile.runtime import kernels

kernels.install()
autoshard.install()
other_backends.install()
