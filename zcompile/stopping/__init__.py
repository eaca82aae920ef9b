"""This package turns a signal to any rank into a request to stop that all ranks see at the same step."""
