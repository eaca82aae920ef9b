"""What the tests share: rank processes, the unsharded reference, models, and checking stand-ins."""
