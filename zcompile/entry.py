"""torch loads this module when a script first names the "zero3" backend."""

from zcompile.backend import zero3

__all__ = ["zero3"]
