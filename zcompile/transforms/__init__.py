"""This package changes how a module computes: its precision, its tiling, and the recomputation of its activations.

`sharding/apply.py` applies these transforms. A transform wraps a method of one module and leaves its class alone. A
deep copy of the module keeps the transform, and a pickled module does not.
"""
