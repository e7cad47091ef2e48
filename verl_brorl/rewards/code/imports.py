"""Names that a program may use without importing them, since the public sets' own testers import them for it."""

import builtins
import re
from functools import cache
from importlib import import_module

# Where two have a name, the later one's counts, as in LiveCodeBench. But typing's Counter is only an alias.
_OPENED = """
    typing string re datetime collections heapq bisect copy math random statistics
    itertools functools operator io sys json
""".split()  # noqa: SIM905
_IMPORTED = (*_OPENED, "time", "fractions", "threading", "os")
_OTHERS = {"np": "import numpy as np", "numpy": "import numpy"}
_OTHERS |= {name: f"from sortedcontainers import {name}" for name in ("SortedList", "SortedDict", "SortedSet")}


def customary_imports(source: str, asked_for: tuple[str, ...] = ()) -> str:
    """Only those that it may use, since importing takes longer than most tests. None answers the task for it."""
    lines = _import_lines()
    words = sorted(set(re.findall(r"(?<![\w.])[A-Za-z]\w*", source)) & lines.keys() - set(asked_for))
    return "\n".join(f"try: {lines[word]}\nexcept ImportError: pass" for word in words)  # its Python may be older


@cache
def _import_lines() -> dict[str, str]:
    lines: dict[str, str] = {}
    for module in map(import_module, _OPENED):
        names = set(getattr(module, "__all__", dir(module))) - set(dir(builtins))
        lines |= {name: f"from {module.__name__} import {name}" for name in names}
    return lines | {name: f"import {name}" for name in _IMPORTED} | _OTHERS
