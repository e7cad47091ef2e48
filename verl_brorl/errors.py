"""The errors that a user, rather than a maintainer, has to act on."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A setting or an input that cannot work. The message names the cause and the cure."""


class Preempted(Exception):
    """A signal has asked the run to stop. The message says what is saved."""


def nearest(name: str, names: Iterable[str]) -> str:
    """Returns the one of `names` that a misspelt `name` most likely meant."""
    names, parts = sorted(names), name.lower().split(".")
    # A right name under the wrong node, as in actor.lr, is likelier than a wrong name under the right one.
    namesakes = [other for other in names if other.split(".")[-1] == parts[-1] and set(parts) <= set(other.split("."))]
    return max(namesakes or names, key=lambda other: difflib.SequenceMatcher(None, other.lower(), name.lower()).ratio())
