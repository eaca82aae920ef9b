"""This package reads the checkpoints that DeepSpeed writes.

DeepSpeed is not imported, and its files are never changed.
"""
