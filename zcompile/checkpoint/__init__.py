"""This package saves and loads checkpoints, and exports weights.

A *checkpoint group* is the ranks that work on files together. They communicate through torch's store, so a save can run
in the background during training. Each step of a save or a load succeeds on all ranks or raises on all ranks.

A checkpoint holds *entries*, which are values under string keys, and *facts*, which are JSON metadata such as the
number of ranks and the tied weights. A stored format never changes. docs/checkpoints.md describes the format.
"""
