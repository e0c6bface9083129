"""Commands for this system's shell: PowerShell on Windows, and a POSIX shell elsewhere."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Mapping

ON_WINDOWS = sys.platform == "win32"


def quote(word: str) -> str:
    """Quote a word, if the shell would otherwise split or expand it."""
    if not ON_WINDOWS:
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w.:\\/-]+", word) else _powershell_string(word)


def program(quoted_path: str) -> str:
    """Return the start of a command that runs this program."""
    return f"& {quoted_path}" if ON_WINDOWS and quoted_path.startswith("'") else quoted_path


def in_order(first: str, second: str) -> str:
    """Return a command that runs the second if the first succeeds."""
    # The PowerShell that comes with Windows has no `&&`.
    return f"{first}; if ($?) {{ {second} }}" if ON_WINDOWS else f"{first} && {second}"


def set_variables(variables: Mapping[str, str]) -> str:
    """Return the command that sets these environment variables."""
    if ON_WINDOWS:
        return "; ".join(f"$env:{k} = {_powershell_string(v)}" for k, v in variables.items())
    return "export " + " ".join(f"{name}={quote(value)}" for name, value in variables.items())


def unset_variable(name: str) -> str:
    """Return the command that removes an environment variable."""
    return f"Remove-Item Env:{name}" if ON_WINDOWS else f"unset {name}"


def _powershell_string(text: str) -> str:
    # PowerShell takes typographic single quotes for plain ones too.
    return "'" + re.sub("(['\u2018-\u201b])", r"\1\1", text) + "'"
