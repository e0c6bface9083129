"""What an entry of the reviewed list says, and what a search finds outside that list."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple


class Live(NamedTuple):
    """A kind of object that keeps addresses for as long as one exists."""

    #: The sentence with which a park is refused.
    refusal: str
    #: Names of the library's classes, in whichever of its modules. Subclasses count too. With no
    #: names, any layer, tensor or optimizer of PyTorch's kind that the library defines.
    classes: tuple[str, ...] = ()
    #: Narrows that down to some of the objects. It must run none of the user's code.
    only_if: Callable[[Any], bool] = lambda _: True


class Review(NamedTuple):
    """One library, and what reading it showed."""

    name: str
    #: The version that was read. The entry holds for the others as well.
    version: str
    reason: str
    #: Its Python packages. These include the native libraries in their directories.
    packages: tuple[str, ...] = ()
    #: The entry does not hold for those native libraries, which are searched like any others.
    is_python_only: bool = False
    #: A regular expression for the end of its other libraries' paths, in lower case and with "/".
    #: A file's name is matched without "lib", its version and its extension.
    libraries: str | None = None
    #: It is safe until one of these exists, and with none, always.
    until: tuple[Live, ...] = ()
    #: It keeps addresses where no search can see them, so it is never safe once it is loaded.
    is_refused: bool = False


class Keeper(NamedTuple):
    """Code that may have kept an address. Nothing shows that it has let go, so this is final."""

    #: The start of a sentence, such as "Cell [3]".
    title: str
    #: The rest of it, such as "uses data_ptr". ``None`` if the code could not be read.
    evidence: str | None

    @property
    def refusal(self) -> str:
        why = f"{self.evidence}, so" if self.evidence else "cannot be read, and"
        return (
            f"{self.title} {why} it may have kept a tensor's address, which moving would change. "
            "That holds until a restart."
        )
