"""What `import pytest` gives in a sandbox. The real one writes files, and takes longer to load than most tests."""

import re
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

_CASES, _FIXTURE = "pytest_cases", "pytest_fixture"


@contextmanager
def _expect_exception(kind: Any, match: Any) -> Iterator[Any]:
    """Fails unless the block raises an exception of this kind whose message matches."""
    caught = types.SimpleNamespace()
    try:
        yield caught
    except Exception as error:  # so never `Failed`
        if not (isinstance(error, kind) and re.search(match or "", str(error))):
            raise
        caught.value, caught.type, caught.match = error, type(error), partial(_require_match, str(error))
    else:
        fail("it did not raise")


def _require_match(text: str, pattern: Any) -> bool:
    """Returns True if the pattern is found in the text, and otherwise fails the test."""
    return bool(re.search(pattern, text)) or fail("the message differs")


def raises(kind: Any, *call: Any, **keywords: Any) -> Any:
    """Stands in for `pytest.raises`, as a context manager or with a function to call."""
    if not call:
        return _expect_exception(kind, keywords.get("match"))
    with _expect_exception(kind, None) as caught:
        call[0](*call[1:], **keywords)
    return caught


def fail(reason: str = "", **_: Any) -> bool:
    """Fails the test, as `pytest.fail` does."""
    raise AssertionError(reason)


def main(*_: Any) -> int:
    """Stands in for `pytest.main` and does nothing, since the judge runs the tests."""
    return 0


class approx:
    __array_ufunc__ = None  # an array then leaves `==` to us

    def __init__(self, expected: Any, rel: Any = None, abs: Any = None, nan_ok: bool = False) -> None:
        self._expected, self._nan_ok = expected, nan_ok
        default_relative = 1e-6 if abs is None else 0
        self._relative = default_relative if rel is None else rel
        self._absolute = 1e-12 if abs is None else abs

    def __eq__(self, value: object) -> bool:
        return self._is_near(value, self._expected)

    def _is_near(self, value: Any, expected: Any) -> bool:
        """Returns whether the value is within the tolerance of the expected one, item by item for containers."""
        value, expected = (each.tolist() if type(each).__module__ == "numpy" else each for each in (value, expected))
        if isinstance(expected, dict):
            has_keys = isinstance(value, dict) and value.keys() == expected.keys()
            return has_keys and all(self._is_near(value[key], expected[key]) for key in expected)
        if isinstance(expected, (list, tuple)):
            is_as_long = isinstance(value, (list, tuple)) and len(value) == len(expected)
            return is_as_long and all(map(self._is_near, value, expected))
        if value == expected or (self._nan_ok and value != value and expected != expected):
            return True
        try:
            return float(abs(value - expected)) <= max(self._relative * float(abs(expected)), self._absolute) < 1e999
        except TypeError:
            return False


class _Param(NamedTuple):
    values: tuple[Any, ...]
    marks: list[Any]


def param(*values: Any, marks: Any = (), **_: Any) -> _Param:
    """Stands in for `pytest.param`: returns one case of a parametrised test, with its marks."""
    return _Param(values, list(marks) if isinstance(marks, (list, tuple)) else [marks])


def _with_cases(cases: list[dict[str, Any]], test: Any) -> Any:
    """Returns the test, with its parametrised cases set to the product of its earlier ones and these."""
    setattr(test, _CASES, [earlier | case for earlier in getattr(test, _CASES, [{}]) for case in cases])
    return test


class _Marks:
    def parametrize(self, argnames: Any, argvalues: Any, **_: Any) -> Callable[[Any], Any]:
        """Returns a decorator that gives a test one case for each row of values that is not skipped."""
        names = re.findall(r"\w+", argnames) if isinstance(argnames, str) else argnames
        is_bare = isinstance(argnames, str) and len(names) == 1
        rows = [row if isinstance(row, _Param) else param(*([row] if is_bare else row)) for row in argvalues]
        rows = [row for row in rows if not any(mark is _skip_mark for mark in row.marks)]
        return partial(_with_cases, [dict(zip(names, row.values)) for row in rows])  # noqa: B905

    def skipif(self, condition: Any, **_: Any) -> Callable[..., Any]:
        """Returns a decorator that skips a test if the condition holds."""
        return _skip_mark if condition else _ignored_mark

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _skip_mark if name in ("skip", "xfail") else _ignored_mark


def _skip_mark(test: Any = None, *_: Any, **__: Any) -> Any:
    """Marks a test as skipped, by giving it no cases. A mark may be called with its options first."""
    return _with_cases([], test) if callable(test) else _skip_mark


def _ignored_mark(test: Any = None, *_: Any, **__: Any) -> Any:
    """Returns the test unchanged, for a mark that has no effect here. It may be called with its options first."""
    return test if callable(test) else _ignored_mark


mark = _Marks()


def fixture(function: Any = None, params: Any = (None,), **_: Any) -> Any:
    """Marks a function as a fixture, as `pytest.fixture` does."""
    if function is None:
        return partial(fixture, params=params)
    setattr(function, _FIXTURE, list(params))
    return function


def is_fixture(function: Any) -> bool:
    return isinstance(function, (types.FunctionType, types.MethodType)) and hasattr(function, _FIXTURE)


def expand_cases(test: Any, find: Callable[[str], Any], owner: Any = None) -> Iterator[Callable[[], Any]]:
    """Yields a call of the test for each of its cases. `find` gives the fixture or the value for an argument's name."""
    for outer in getattr(owner, _CASES, [{}]):
        for case in getattr(test, _CASES, [{}]):
            for known in _with_fixtures(_required_arguments(test), outer | case, find):
                yield partial(test, **{name: known[name] for name in _required_arguments(test)})


def _required_arguments(function: Any) -> list[str]:
    """Returns the names of the function's arguments that have no default."""
    inner = getattr(function, "__wrapped__", function)
    names = inner.__code__.co_varnames[isinstance(function, types.MethodType) : inner.__code__.co_argcount]
    return list(names[: len(names) - len(inner.__defaults__ or ())])


def _with_fixtures(names: list[str], known: dict[str, Any], find: Callable[[str], Any]) -> Iterator[dict[str, Any]]:
    """Yields `known` with values for the missing names, once for each combination of the fixtures' parameters."""
    if not (missing := [name for name in names if name not in known and name != "request"]):
        yield known
    elif not is_fixture(found := find(missing[0])):
        yield from _with_fixtures(names, known | {missing[0]: found}, find)
    else:
        for each in getattr(found, _FIXTURE):
            for given in _with_fixtures(
                _required_arguments(found), known | {"request": types.SimpleNamespace(param=each)}, find
            ):
                made = found(*map(given.__getitem__, _required_arguments(found)))
                value = next(made) if isinstance(made, types.GeneratorType) else made
                yield from _with_fixtures(names, given | {missing[0]: value}, find)
