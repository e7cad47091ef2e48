"""Python values as JSON that keeps their built-in types and nothing else, so no object can bring its own `==`."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Complex, Integral, Real
from typing import Any

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "bytes": bytes, "dict": dict}


def pack(value: Any, special: Callable[[Any], Any] = lambda value: None) -> Any:
    """`special` may pack a value in its own way, as `{kind: packed parts}`."""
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
    """`readers` has a function of the parts for each special kind."""
    if isinstance(packed, dict):
        ((name, items),) = packed.items()
        parts = [unpack(item, readers) for item in items]
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](parts)
        return complex(*parts) if name == "complex" else readers[name](*parts)
    return [unpack(item, readers) for item in packed] if isinstance(packed, list) else packed
