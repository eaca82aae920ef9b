"""What runs when a sharded model does. Nothing here imports `zcompile.passes`."""
