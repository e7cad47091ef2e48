"""The mutable objects of which both ends of a link hold a copy, so that `is` and changes work as in one process."""

import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from importlib import import_module
from itertools import chain
from operator import eq, is_
from typing import Any, Optional

# A subclass counts as the first of these that it is.
_CONTAINERS = {kind.__name__: kind for kind in (list, Counter, OrderedDict, dict, set, deque, bytearray)}
_OF_CLASS, _ARRAY, _VIEW = "class ", "array ", " of "


class _Shared:
    __slots__ = ("items", "kind", "value")
    same = staticmethod(is_)

    def __init__(self, value: Any, kind: str) -> None:
        self.value, self.kind = value, kind
        self.items: Optional[list[Any]] = None  # as the other end knows them  # noqa: UP045

    def content(self) -> Any:
        """Returns the container itself, or the dict of an object's attributes."""
        return self.value if self.kind in _CONTAINERS else vars(self.value)

    def items_now(self) -> list[Any]:
        """Returns the object's present items as a flat list, in which a dict's keys and values alternate."""
        content = self.content()
        return list(chain.from_iterable(content.items()) if isinstance(content, dict) else content)

    def fill(self, items: list[Any]) -> None:
        """Replaces the object's content, in place, with the items of a flat list."""
        content = self.content()
        content.clear()
        if isinstance(content, dict):
            pairs = zip(items[::2], items[1::2])  # noqa: B905
            content.update({key: item for key, item in pairs if content is self.value or key[:2] != "__"})
        else:
            (content.update if isinstance(content, set) else content.extend)(items)
        self.items = self.items_now()

    def has_changed(self) -> bool:
        """Returns whether the items differ from those last recorded, and records the present ones."""
        known, self.items = self.items, self.items_now()
        return known is None or len(known) != len(self.items) or not all(map(self.same, known, self.items))

    def references(self) -> int:
        """Returns the object's reference count."""
        return sys.getrefcount(self.value)


class _SharedArray(_Shared):
    """A numpy array of numbers. Its kind holds its type and shape, and for a view its base, offset and strides."""

    __slots__ = ()
    same = staticmethod(eq)  # its items are made anew each time

    def items_now(self) -> list[Any]:
        """Returns the array's present numbers as a flat list."""
        return self.value.ravel().tolist()

    def fill(self, items: list[Any]) -> None:
        """Overwrites the array's numbers in place, unless it is read-only."""
        if self.value.flags.writeable:
            self.value.flat = items
        self.items = self.items_now()


_ONLY_OURS = _Shared([], "list").references()


class SharedObjects:
    """One end's registry of shared objects. `classes` are the tests' own.

    The objects travel in a flat list, so that they may form long chains and cycles.
    """

    def __init__(self, classes: dict[str, Any]) -> None:
        self._classes = classes
        self._shared: dict[int, _Shared] = {}
        self._numbers: dict[int, int] = {}  # by `id`
        self._unsent: list[int] = []
        self._last_number = 0

    def __getitem__(self, number: int) -> Any:
        return self._shared[number].value

    def number(self, value: Any) -> int:
        """Returns the object's number, registering it if it is new, or 0 if it is of no kind that is shared."""
        if id(value) not in self._numbers and (kind := self._describe_kind(value)):
            self._register(self._last_number + 1, value, kind)
            self._unsent.append(self._last_number)
        return self._numbers.get(id(value), 0)

    def changes(self, pack: Callable[[list[Any]], Any]) -> list[Any]:
        """Returns the number, kind and packed items of each object that is new or changed since the last message."""
        changed = []
        self._unsent = list(self._shared)
        for number in self._unsent:  # packing adds to it
            if (each := self._shared[number]).has_changed():
                changed.append([number, each.kind, pack(each.items or [])])
        return changed

    def apply(self, changes: list[Any], unpack: Callable[[Any], list[Any]]) -> None:
        """Creates and updates the local copies from the other process's changes."""
        for number, kind, _ in changes:
            if number not in self._shared:
                self._register(number, self._new_empty(kind), kind)
        # An object's hash may need its attributes, so sets and dicts come last.
        for number, _, items in sorted(changes, key=lambda change: change[1] in _CONTAINERS and change[1] != "list"):
            self._shared[number].fill(unpack(items))

    def release_unused(self) -> list[int]:
        """Stops sharing the objects that this process no longer uses, and returns their numbers.

        Otherwise each call would look through all earlier ones.
        """
        released, suspects = [], list(reversed(self._shared))
        while suspects:
            number = suspects.pop()
            if number in self._shared and self._shared[number].references() == _ONLY_OURS:
                suspects += map(
                    self._numbers.__getitem__, self._numbers.keys() & map(id, self._shared[number].items or ())
                )
                self.release(number)
                released.append(number)
        return released

    def release(self, number: int) -> None:
        """Stops sharing the object with this number."""
        del self._numbers[id(self._shared.pop(number).value)]

    def _register(self, number: int, value: Any, kind: str) -> None:
        self._shared[number] = (_SharedArray if kind.startswith(_ARRAY) else _Shared)(value, kind)
        self._numbers[id(value)] = number
        self._last_number = max(self._last_number, number)

    def _describe_kind(self, value: Any) -> str:
        """Returns the text from which the other process makes an object of this type, or "" if it is not shared."""
        for name, kind in _CONTAINERS.items():
            if isinstance(value, kind):
                return name
        if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and value.dtype.kind in "biufc":
            return _ARRAY + " ".join(map(str, [value.dtype.str, *value.shape])) + self._place_in_base(value)
        name = type(value).__name__
        is_plain = isinstance(value, (int, float, complex, bytes, tuple, frozenset))
        return _OF_CLASS + name if name in self._classes and hasattr(value, "__dict__") and not is_plain else ""

    def _place_in_base(self, array: Any) -> str:
        """Describes a view's base, offset and strides, or returns "" unless both ends share its base in one layout."""
        base = self._shared.get(number := self._numbers.get(id(array.base), 0))
        if not (isinstance(base, _SharedArray) and base.value.flags.c_contiguous and array.size):
            return ""
        return _VIEW + " ".join(map(str, [number, array.ctypes.data - base.value.ctypes.data, *array.strides]))

    def _new_empty(self, kind: str) -> Any:
        """Returns an empty container, array or object of the described kind."""
        if kind in _CONTAINERS:
            return _CONTAINERS[kind]()
        if kind.startswith(_ARRAY):
            (_, dtype, *sizes), place = (part.split() for part in kind.partition(_VIEW)[::2])
            numpy, shape = import_module("numpy"), tuple(map(int, sizes))
            if not place:
                return numpy.zeros(shape, dtype)
            base, offset, *strides = map(int, place)
            return numpy.ndarray(shape, dtype, self[base], offset, strides)
        name = kind.removeprefix(_OF_CLASS)
        return object.__new__(self._classes.get(name) or self._classes.setdefault(name, type(name, (), {})))
