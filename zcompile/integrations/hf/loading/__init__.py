"""This package loads a Hugging Face model so that each rank reads only its own shards.

transformers' own loader finds the files and builds the model. `loader.py` takes over where it would read the weights.
"""
