"""This package connects zcompile to other libraries. Nothing outside this package imports them."""
