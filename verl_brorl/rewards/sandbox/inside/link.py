"""Calls between the judge and a runner, in both directions.

Data is copied with its type: built-in values, the standard library's, and objects of classes that the tests define.
A mutable one keeps its identity, by `sharing.py`. Any other object stays where it is. The other side gets a `Remote`,
which equals only itself.
"""

import builtins
import operator
import re
import sys
from collections import UserList, namedtuple
from collections.abc import Callable, ItemsView, Iterable, Mapping, Set
from importlib import import_module
from numbers import Complex, Integral, Real
from typing import Any

from verl_brorl.rewards.sandbox.inside.sharing import SharedObjects

# By module. Each is rebuilt from what its `__reduce__` gives.
_REDUCED = {"range": "builtins", "slice": "builtins"}
_REDUCED |= {"Decimal": "decimal", "Fraction": "fractions"}
_REDUCED |= dict.fromkeys(("date", "time", "datetime", "timedelta", "timezone"), "datetime")
_BUILDERS: dict[str, Callable[..., Any]] = {
    "Pattern": re.compile,
    "keys": lambda keys: dict.fromkeys(keys).keys(),
    "items": lambda items: dict(items).items(),
    "namedtuple": lambda fields, items: namedtuple("Record", fields, rename=True)(*items),
    "ndarray": lambda items, dtype, shape: import_module("numpy").array(items, dtype).reshape(shape),
    "type": lambda name: {name: kind for name, kind in vars(builtins).items() if isinstance(kind, type)}[name],
}
_PLAIN = (int, float, complex, bytes, tuple, frozenset, Mapping, UserList)
_SCALARS = frozenset({type(None), bool, int, float, str})

# All that a program may do with an object of the tests. An attribute would lead it to the expected values.
TESTS_ACTIONS: dict[str, Callable[..., Any]] = {"iter": iter, "next": next, "bool": bool, "len": len}
TESTS_ACTIONS["call"] = lambda function, keywords, *args: function(*args, **keywords)
PROGRAMS_ACTIONS = TESTS_ACTIONS | {"getattr": getattr, "getitem": operator.getitem, "str": str, "repr": repr}

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "bytes": bytes, "dict": dict}


class Failed(BaseException):
    """The program failed this test. A test's own `except Exception` does not catch it."""


def _forwarding_method(action: str) -> Callable[..., Any]:
    """Returns a method of `Remote` that has the other process do this action on the real object."""
    return lambda self, *args: self._link.ask(action, self, *args)


class Remote:
    """A proxy for an object in the other process.

    It has no comparison, arithmetic or `in` of its own, since the other side could answer yes to all.
    """

    def __init__(self, link: "Link", number: int) -> None:
        self._link, self._number = link, number

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._link.ask("call", self, kwargs, *args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # numpy would take an `__array_interface__` for an address in our memory
            raise AttributeError(name)
        return self._link.ask("getattr", self, name)

    __iter__, __next__, __bool__, __len__ = map(_forwarding_method, ("iter", "next", "bool", "len"))
    __getitem__, __str__, __repr__ = map(_forwarding_method, ("getitem", "str", "repr"))


class Link:
    """One side's end. `exchange` sends a message and waits for the next. Objects of `classes` are copied."""

    def __init__(self, exchange: Callable[[Any], Any], actions: dict[str, Any], classes: dict[str, Any]) -> None:
        self._exchange, self._actions, self._shared = exchange, actions, SharedObjects(classes)
        self._lent: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}  # by `id`, which would show the other side our addresses
        self._remotes: dict[int, Remote] = {}
        self._readers = {
            "yours": self._lent.__getitem__,
            "mine": lambda number: self._remotes.setdefault(number, Remote(self, number)),
            "shared": self._shared.__getitem__,
            "built": _build,
        }

    def ask(self, action: str, *args: Any) -> Any:
        """Has the other process do an action, and returns the value or raises its error. Serves requests meanwhile."""
        try:
            reply = self._exchange({"action": action, **self._encode_message(args)})
            while "action" in reply:
                reply = self._exchange(self.answer(reply))
            value = self._decode_message(reply)
            if not (raised := reply["raised"]):
                return value
            kind = getattr(builtins, raised)
            # Any other StopIteration would end a test's loop early.
            is_usable = issubclass(kind, Exception) and (kind is not StopIteration or action == "next")
            error = kind.__new__(kind, value) if is_usable else RuntimeError(value)
        except Exception:
            raise Failed from None
        raise error

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """Does the action that the other process requests, and returns the reply with its value or error."""
        args, raised = self._decode_message(request), None
        try:
            value = self._actions[request["action"]](*args)
        except Exception as error:
            value, raised = str(error), next(kind for kind in type(error).__mro__ if _is_built_in(kind)).__name__
        del args  # so that those which the call has not kept are released
        return {"raised": raised, **self._encode_message(value)}

    def _encode_message(self, value: Any) -> dict[str, Any]:
        """Returns a message with the packed value, and with the shared objects that have changed or been released."""
        packed, changes = pack(value, self._pack_special), self._shared.changes(self._pack_all)
        return {"value": packed, "changes": changes, "released": self._shared.release_unused()}

    def _pack_all(self, items: list[Any]) -> list[Any]:
        return [item if type(item) in _SCALARS else pack(item, self._pack_special) for item in items]

    def _pack_special(self, value: Any) -> Any:
        """Packs a value that is remote, shared, rebuilt from parts or lent by reference.

        Returns None for plain data.
        """
        if type(value) is Remote:
            return {"yours": [value._number]}
        if number := self._shared.number(value):
            return {"shared": [number]}
        if parts := _parts_to_rebuild(value):
            return {"built": [pack(part, self._pack_special) for part in parts]}
        if isinstance(value, _PLAIN) or type(value).__module__.startswith(("numpy", "sortedcontainers")):
            return None
        number = self._numbers.setdefault(id(value), len(self._numbers))
        self._lent[number] = value
        return {"mine": [number]}

    def _decode_message(self, message: dict[str, Any]) -> Any:
        """Returns a message's value, and applies its changes to the shared objects."""
        self._shared.apply(message["changes"], self._unpack_all)
        value = unpack(message["value"], self._readers)
        for number in message["released"]:
            self._shared.release(number)
        return value

    def _unpack_all(self, items: list[Any]) -> list[Any]:
        return [item if type(item) in _SCALARS else unpack(item, self._readers) for item in items]


def _is_built_in(kind: type) -> bool:
    return vars(builtins).get(kind.__name__) is kind


def _parts_to_rebuild(value: Any) -> Any:
    """Returns the arguments from which `_build` makes a copy of the value, or None.

    They hold no list of ours, since a shared one is filled only later.
    """
    name = (kind := type(value)).__name__
    if name in _REDUCED and kind.__module__ == _REDUCED[name]:
        return name, *value.__reduce__()[1]
    if isinstance(value, type):
        return ("type", value.__name__) if _is_built_in(value) else None
    if isinstance(value, re.Pattern):
        return name, value.pattern, value.flags
    if isinstance(value, Set) and not isinstance(value, (set, frozenset)):
        return "items" if isinstance(value, ItemsView) else "keys", tuple(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", value._fields, tuple(value)
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return "ndarray", tuple(value.ravel().tolist()), value.dtype.str, value.shape
    return None


def _build(name: str, *parts: Any) -> Any:
    """Rebuilds a standard type's value, such as a date or a Fraction, from the type's name and its parts."""
    return (_BUILDERS.get(name) or getattr(import_module(_REDUCED[name]), name))(*parts)


# Python values as JSON that keeps their built-in types and nothing else, so no object can bring its own `==`.


def pack(value: Any, special: Callable[[Any], Any] = lambda value: None) -> Any:
    """Returns the value as JSON data that keeps its built-in types.

    `special` may pack a value in its own way, as `{kind: packed parts}`.
    """
    if value is None or type(value) in (bool, int, float) or isinstance(value, str):
        return value
    if packed := special(value):
        return packed
    if type(value).__module__ == "numpy":
        return pack(value.tolist(), special)
    if isinstance(value, Real) or type(value).__module__ == "decimal":
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Complex):
        return {"complex": [value.real, value.imag]}
    if not isinstance(value, Iterable):
        raise TypeError(f"a {type(value).__name__} is no plain value")
    if isinstance(value, Mapping):
        return {"dict": [[pack(key, special), pack(item, special)] for key, item in value.items()]}
    items = [pack(item, special) for item in value]
    return next(({name: items} for name, kind in _COLLECTIONS.items() if isinstance(value, kind)), items)


def unpack(packed: Any, readers: Any = None) -> Any:
    """Returns the value that `pack` has packed. `readers` has a function of the parts for each special kind."""
    if isinstance(packed, dict):
        ((name, items),) = packed.items()
        parts = [unpack(item, readers) for item in items]
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](parts)
        return complex(*parts) if name == "complex" else readers[name](*parts)
    return [unpack(item, readers) for item in packed] if isinstance(packed, list) else packed
