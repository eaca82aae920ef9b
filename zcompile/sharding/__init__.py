"""This package shards a module in place, and keeps it sharded as it is extended, converted and copied.

A parameter keeps its Python object, and so its ties, hooks and attributes. Each module gets a `ModuleState`, its
*mark*, which says which sharded model the module is part of. Anything that cannot be sharded is refused before the
model has changed.
"""
