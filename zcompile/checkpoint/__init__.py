"""This package saves and loads checkpoints, and exports weights.

A *checkpoint group* is the ranks that work on files together. They agree through torch's store, so a save can go on
beside training. Each step succeeds on all of them or raises on all. A stored format never changes:
docs/checkpoints.md describes it.
"""
