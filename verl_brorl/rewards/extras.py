"""The extras of a reward: what a reward function returns beside its score. They can be anything, and stop no run."""

import logging
import math
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from numbers import Integral, Real
from typing import Any

import numpy as np

logger = logging.getLogger(__name__)

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_DEPTH = 16


def to_json_types(value: Any) -> Any:
    """Returns `value` in JSON's types, which every process, store and dump takes.

    What has no such form becomes text.
    """
    with suppress(Exception):  # an object's own methods may raise anything
        return _convert(value, _MAX_DEPTH)
    with suppress(Exception):
        return _convert(reprlib.repr(value), _MAX_DEPTH)
    return f"<{type(value).__name__}>"


def _convert(value: Any, depth_left: int) -> Any:
    """Converts `value` to JSON's types recursively. Raises if it cannot, or if it is nested too deeply."""
    if depth_left < 0:
        raise ValueError("nested too deeply, or contains itself")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()  # half of a character cannot be written to a file
    if isinstance(value, Integral):
        whole = int(value)
        if whole.bit_length() < 64:
            return whole
        if whole.bit_length() < 1024:
            return float(whole)
        return math.inf if whole > 0 else -math.inf
    if isinstance(value, Mapping):
        return {str(to_json_types(key)): _convert(item, depth_left - 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_convert(item, depth_left - 1) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, Real):  # numpy and torch
        return _convert(value.item() if math.prod(value.shape) == 1 else value.tolist(), depth_left - 1)
    return float(value.__float__())  # float(value) would also read bytes as a number


def without_reward(extras: dict[str, Any]) -> dict[str, Any]:
    """Returns the extras without the key `reward`, which in validation names the score."""
    return {name: value for name, value in extras.items() if name != "reward"}


def is_finite(value: Any) -> bool:
    """Returns whether the value is a finite number that fits float32.

    Sums and squares of such numbers cannot overflow in float64.
    """
    return isinstance(value, int | float) and abs(value) <= _FLOAT32_MAX


def finite_or_none(name: str, values: Iterable[Any]) -> list[float | None]:
    """Returns an extra's values with None for each that is no finite number. Warns once if only some are."""
    values = list(values)
    numeric = any(isinstance(value, int | float) for value in values)
    if numeric and not all(value is None or is_finite(value) for value in values):
        _warn_not_finite_once(name)
    return [value if is_finite(value) else None for value in values]


@cache
def _warn_not_finite_once(name: str) -> None:
    logger.warning("The reward function's %s is not always a finite number. Its metrics leave out those values.", name)
