"""This package holds zcompile with other libraries. Nothing outside this package imports them."""
