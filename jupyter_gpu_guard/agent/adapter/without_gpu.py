"""Runs a cell while the kernel's tensors are parked, so that it leaves nothing different.

A parked tensor is a CPU tensor, and code can tell: ``.cpu()`` gives an alias instead of a copy,
and what is computed from it stays on the CPU. So the cell runs in a forked copy of the kernel,
which is then thrown away. Only statements that cannot tell run in the kernel itself.
"""

from __future__ import annotations

import ast
import inspect
from typing import Any, Callable, Dict

from .forked_cell import CannotForkError, run_in_fork

Reply = Dict[str, Any]

DISCARDED = (
    "This cell ran in a temporary copy of the kernel, with its tensors on the CPU. The files that "
    "it wrote stay. Its changes to variables were discarded."
)
_ONLY_SAVING = (
    "The cell did not run: {} While this kernel is parked, a cell can only delete variables, or "
    "save and print them with statements like these:\n"
    '    torch.save({{"model": model.state_dict(), "step": step}}, "checkpoint.pt")\n'
    '    model.save_pretrained("checkpoint")\n'
    "    print(loss.item())"
)
_READING_METHODS = ("state_dict", "item", "tolist")


class CellRefusedError(Exception):
    """The cell has not run, and the message says why."""


async def run_without_gpu(kernel: Any, execute: Callable[..., Any], *args: Any, **kw: Any) -> Reply:
    """Run the cell that ``do_execute``'s arguments describe, and return its reply."""
    call = inspect.signature(execute).bind(*args, **kw)
    code = call.arguments["code"]
    if not _consists_of(code, _deletes):
        try:
            return run_in_fork(kernel, execute, call, DISCARDED)
        except CannotForkError as reason:
            if not _consists_of(code, _deletes, _saves):
                raise CellRefusedError(_ONLY_SAVING.format(reason)) from None
    reply: Reply = await execute(*args, **kw)
    return reply


def _consists_of(code: str, *kinds: Callable[[ast.stmt], bool]) -> bool:
    try:
        statements = ast.parse(code).body
    except (SyntaxError, ValueError):  # It may have IPython's magics.
        return False
    return all(any(is_kind(statement) for is_kind in kinds) for statement in statements)


def _deletes(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Delete) and all(map(_only_reads, statement.targets))


def _saves(statement: ast.stmt) -> bool:
    """Return whether it calls ``torch.save``, ``save_pretrained`` or ``print`` on plain values."""
    if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
        return False
    call, function = statement.value, statement.value.func
    if isinstance(function, ast.Attribute):
        is_torch_save = function.attr == "save" and _is_name(function.value, "torch")
        is_saving = is_torch_save or function.attr == "save_pretrained"
    else:
        is_saving = _is_name(function, "print")
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return is_saving and all(map(_only_reads, [function, *arguments]))


def _only_reads(node: ast.AST) -> bool:
    """Return whether the expression only names values, or gathers them in a container."""
    if isinstance(node, ast.Call):
        is_reading = isinstance(node.func, ast.Attribute) and node.func.attr in _READING_METHODS
        return is_reading and not (node.args or node.keywords) and _only_reads(node.func)
    names = ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Constant, ast.UnaryOp
    containers = ast.Dict, ast.List, ast.Tuple, ast.JoinedStr, ast.FormattedValue
    is_plain = not isinstance(node, ast.expr) or isinstance(node, (*names, *containers))
    return is_plain and all(map(_only_reads, ast.iter_child_nodes(node)))


def _is_name(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name
