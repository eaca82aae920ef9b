"""This package is `zcompile launch`: DeepSpeed's launcher, built on torchrun, whose agent starts each host's ranks."""
