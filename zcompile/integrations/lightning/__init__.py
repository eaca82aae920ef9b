"""This package holds strategies for Lightning's Trainer and for Fabric.

They start ranks as Lightning's DDP strategies do.
"""

from zcompile.integrations.lightning.fabric import ZCompileFabricStrategy
from zcompile.integrations.lightning.trainer import ZCompileStrategy

__all__ = ["ZCompileFabricStrategy", "ZCompileStrategy"]
