"""Plain tensors that stand in for a sharded one, and the checks that keep them from quietly giving another result."""
