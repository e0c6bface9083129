"""Changes to other people's objects, which go in together or not at all."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo = ExitStack()

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.undo()
            raise

    def set_item(self, mapping: dict[str, Any], key: str, value: object) -> None:
        self._undo.callback(_restore, mapping, key, value, mapping.get(key, _ABSENT))
        mapping[key] = value

    def set_method(self, instance: object, name: str, method: Callable[..., Any]) -> None:
        self.set_item(vars(instance), name, method)

    def set_class_attribute(self, kind: type, name: str, value: object) -> None:
        earlier = vars(kind).get(name, _ABSENT)

        def restore() -> None:
            if vars(kind).get(name) is value:
                delattr(kind, name) if earlier is _ABSENT else setattr(kind, name, earlier)

        self._undo.callback(restore)
        setattr(kind, name, value)

    def prepend(self, items: list[Any], item: object) -> None:
        items.insert(0, item)
        self._undo.callback(items.remove, item)

    def undo(self) -> None:
        self._undo.close()


def _restore(mapping: dict[str, Any], key: str, ours: object, earlier: object) -> None:
    # Whoever has patched over ours goes on calling it, and would lose their own patch.
    if mapping.get(key) is ours:
        if earlier is _ABSENT:
            del mapping[key]
        else:
            mapping[key] = earlier
