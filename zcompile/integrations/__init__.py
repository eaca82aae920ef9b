"""This package connects zcompile to other libraries: Hugging Face's and Lightning."""
