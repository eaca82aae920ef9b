"""This package holds what the Trainer and Accelerate integrations share, and Hugging Face's file formats."""
