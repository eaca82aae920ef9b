"""`zcompile launch`: DeepSpeed's launcher, on torchrun. On each host, torchrun's agent starts the ranks."""
