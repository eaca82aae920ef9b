"""DeepSpeed's config files and engine, as a thin layer over the rest."""
