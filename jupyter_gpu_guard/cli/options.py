"""Parameter types that several commands share."""

from __future__ import annotations

import click

from ..units import parse_bytes
from .size import Size


def size(text: str) -> int:
    try:
        parsed = parse_bytes(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if not parsed:
        raise click.BadParameter("The size must be more than zero.")
    return parsed


def share_or_size(text: str) -> Size:
    try:
        return Size.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


SIZE = click.types.convert_type(size)
