"""This package implements `zcompile launch`, which is DeepSpeed's launcher rebuilt on torchrun.

On each host, torchrun's *agent* process starts that host's ranks.
"""
