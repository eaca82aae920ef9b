"""This package keeps weights in the 8-bit and 4-bit float formats that models are published in.

An *encoded* weight is a frozen wrapper weight, as `tensor/packed.py` defines those. It shows the dense shape and dtype,
and its two parts are the *codes* and their *scales*. Each operator that reads it decodes the gathered parts.
"""
