"""The line in which a Hub's users wait for each GPU."""

from .lines import Lines
from .seats import Seat

__all__ = ["Lines", "Seat"]
