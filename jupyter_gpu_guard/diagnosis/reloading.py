"""The commonest shortage in a notebook: a cell loads its model again beside the old one."""

from __future__ import annotations

import ast
import re

from ..model import Variable
from ..room.remedies import HEADROOM_BYTES
from .facts import Facts
from .pressure import Pressure

_MAGIC = re.compile(r"^([ \t]*)[%!].*", re.M)


def reloaded_variable(
    facts: Facts, failing_line: int | None, pressure: Pressure
) -> Variable | None:
    """The large variable that the failed statement was to replace, if dropping it makes room."""
    replaced = _replaced_names(facts.source, failing_line)
    held = sum(variable.bytes for variable in facts.variables)
    shortfall = (pressure.requested or HEADROOM_BYTES) - pressure.free
    least = max(held / 5, shortfall)
    return next((v for v in facts.variables if v.name in replaced and v.bytes >= least), None)


def _replaced_names(source: str, failing_line: int | None) -> set[str]:
    try:
        cell = ast.parse(_MAGIC.sub(r"\1pass", source))
    except (SyntaxError, ValueError, RecursionError):
        return set()
    replaced: set[str] = set()
    for node in ast.walk(cell):
        if not (isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Call)):
            continue
        if failing_line is None or node.lineno <= failing_line <= (node.end_lineno or 0):
            names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
            stored = {name.id for name in names if isinstance(name.ctx, ast.Store)}
            replaced |= stored - {name.id for name in names if isinstance(name.ctx, ast.Load)}
    return replaced
