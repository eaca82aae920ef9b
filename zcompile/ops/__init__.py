"""This package describes operators: the schemas of zcompile's operators, and the traits of torch's operators.

It does not depend on sharded tensors.
"""
