"""The code of `inside/` as one script, and the report that it prints."""

import json
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from verl_brorl.errors import UsageError

REPORT = "verl-brorl report "
_PACKAGE = "verl_brorl.rewards.sandbox.inside"
# Each comes after its imports.
_MODULES = ("sharing", "link", "confinement", "threads", "runner", "outputs", "small_pytest", "judge", "server")


class SandboxError(UsageError):
    """The sandbox failed, which says nothing about the program."""


class Toolkit(NamedTuple):
    """What a sandbox has ready for its programs."""

    packages: tuple[str, ...]  # those of this environment that a local sandbox shows, if they are installed
    warm_up: str  # code that runs once, as the sandbox starts


@cache
def script(toolkit: Toolkit, once: bool, first: str = "") -> str:
    """Returns the Python script that loads `inside/` and serves jobs, or only one with `once`.

    `first` is code that runs before the toolkit's warm-up.
    """
    sources = {
        f"{_PACKAGE}.{name}": resources.files(_PACKAGE).joinpath(f"{name}.py").read_text("utf-8") for name in _MODULES
    }
    return (
        "import os, sys, types\n"
        "os.environ.update(OPENBLAS_NUM_THREADS='1', OMP_NUM_THREADS='1')\n"
        f"for name, source in {sources!r}.items():\n"
        "    sys.modules[name] = module = types.ModuleType(name)\n"
        "    exec(compile(source, name, 'exec'), vars(module))\n"
        f"exec({first + toolkit.warm_up!r}, {{}})\n"
        f"module.serve({REPORT!r}, once={once})\n"
    )


def read_report(printed: str, complaint: str) -> dict[str, Any]:
    """Parses the report on the last printed line. Raises `SandboxError` with the complaint if there is none."""
    if not (line := printed.rstrip().rpartition("\n")[2]).startswith(REPORT):
        raise SandboxError(f"the sandbox gave no report: {complaint.strip()[-500:]}")
    return json.loads(line.removeprefix(REPORT))
