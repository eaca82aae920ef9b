"""This package changes how a module computes: its precision, and tiling. `sharding/apply.py` applies them.

A transform wraps a method of one module and leaves its class alone. It follows a deep copy, and is gone from a pickle.
"""
