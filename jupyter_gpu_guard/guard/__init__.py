"""What watches a set of kernels, with or without a Jupyter server."""

from .guard import Guard

__all__ = ["Guard"]
