"""Saving, loading and exporting. docs/checkpoints.md gives the format."""
