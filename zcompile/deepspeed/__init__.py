"""DeepSpeed's config files and its engine, on top of `zcompile.shard`. DeepSpeed itself is never imported."""
