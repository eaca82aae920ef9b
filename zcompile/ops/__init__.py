"""This package knows operators: the schemas of our own, and the traits of torch's. It needs none of our tensors."""
