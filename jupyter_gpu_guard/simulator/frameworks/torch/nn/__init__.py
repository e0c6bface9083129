"""Stand-in for ``torch.nn``."""

from . import functional

__all__ = ["functional"]


class Module:
    pass


class Parameter:
    pass
