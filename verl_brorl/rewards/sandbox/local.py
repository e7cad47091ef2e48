"""Sandboxes on this node. Each serves one job after another, since a program can leave nothing behind in it."""

import os
import queue
import select
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import threading
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from verl_brorl.rewards.sandbox.script import SandboxError, Toolkit, read_report, script

_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/usr/local/lib", "/lib", "/lib64", "/etc/ld.so.cache")
_PYTHONS_LIBRARIES = os.path.realpath(Path(sys.base_prefix, sys.platlibdir))
_ENVIRONMENT = {
    "LD_LIBRARY_PATH": _PYTHONS_LIBRARIES,
    "PYTHONHASHSEED": "0",  # equal programs print sets in the same order
    "PYTHONUTF8": "1",
    "MALLOC_ARENA_MAX": "1",  # or each thread would reserve 64 MiB of the limit on memory
}
_PYTHON = os.path.realpath(sys.executable if sys.prefix == sys.base_prefix else sys._base_executable)  # type: ignore[attr-defined]
_SHOWN = (*_SYSTEM_LIBRARIES, _PYTHONS_LIBRARIES, _PYTHON)
_DEVICES = ("/dev/zero", "/dev/random", "/dev/urandom")
# The folder that holds the packages stays closed, so Python is told where each one is.
_LANDLOCK = """
import sys, types
from importlib.util import spec_from_file_location
from verl_brorl.rewards.sandbox.inside.confinement import read_only
read_only({shown!r}, {hidden!r})
origins = {origins!r}
find = lambda name, *_: spec_from_file_location(name, origins[name]) if name in origins else None
sys.meta_path.append(types.SimpleNamespace(find_spec=find))
"""


def _sandbox_command(toolkit: Toolkit) -> list[str]:
    """Returns the command line that starts a sandbox, under bubblewrap or else Landlock.

    Of the files it shows only Python, its libraries and the toolkit's packages.
    """
    python = [_PYTHON, "-S", "-B", "-P", "-c"]
    origins = {spec.name: spec.origin for spec in map(find_spec, toolkit.packages) if spec and spec.origin}
    packages = [path.parent if path.stem == "__init__" else path for path in map(Path, origins.values())]
    packages += [path.with_name(f"{path.name}.libs") for path in packages]  # a wheel's shared libraries
    if bubblewrap_fault():
        first = _LANDLOCK.format(
            shown=[*_SHOWN, *_DEVICES, *map(str, packages)], hidden=_hidden_folders(), origins=origins
        )
        return [*python, script(toolkit, once=False, first=first)]
    return [*_bubblewrap_command(packages), *python, script(toolkit, once=False)]


def _hidden_folders() -> list[str]:
    """Returns the folders of installed packages that lie within what a sandbox shows, and must be hidden."""
    folders = {*site.getsitepackages([sys.base_prefix, "/usr", "/usr/local"]), sysconfig.get_path("purelib")}
    within = tuple(f"{folder}/" for folder in _SHOWN)
    return sorted({path for path in map(os.path.realpath, folders) if os.path.isdir(path) and path.startswith(within)})


def _bubblewrap_command(packages: list[Path]) -> list[str]:
    """Returns the `bwrap` command that shows only Python, the system's libraries and these packages, read-only."""
    # No --die-with-parent, which means the thread that started it. The end of its input ends a sandbox.
    command = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--as-pid-1", "--cap-drop", "ALL", "--dev", "/dev"]
    for path in _SHOWN:
        command += ["--ro-bind-try", path, path]
    for path in _hidden_folders():
        command += ["--tmpfs", path, "--remount-ro", path]
    for package in packages:
        command += ["--ro-bind-try", str(package), f"/packages/{package.name}"]
    return [*command, "--setenv", "PYTHONPATH", "/packages", "--remount-ro", "/dev", "--remount-ro", "/"]


@cache
def bubblewrap_fault() -> str:
    """Returns why bubblewrap cannot start here, in which case Landlock takes its place, or "" if it can."""
    if not shutil.which("bwrap"):
        return "bwrap is not on the PATH"
    command = [*_bubblewrap_command([]), _PYTHON, "-S", "-c", ""]
    trial = subprocess.run(command, env=_ENVIRONMENT, capture_output=True, text=True, errors="replace")
    if not trial.returncode:
        return ""
    return trial.stderr.strip() or f"bwrap ended with {trial.returncode}"


class Sandbox:
    def __init__(self, toolkit: Toolkit) -> None:
        command = _sandbox_command(toolkit)
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            env=_ENVIRONMENT,
            cwd=_PYTHONS_LIBRARIES,  # where a program finds no input.txt
            start_new_session=True,
        )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: str, patience_s: float) -> dict[str, Any]:
        """Sends the sandbox a job and returns its report. Raises `SandboxError` if none comes within `patience_s`."""
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(job.encode())
            self._process.stdin.flush()
        answer = select.poll()
        answer.register(self._process.stdout)
        if not answer.poll(1000 * patience_s):
            raise SandboxError(f"the sandbox was silent for {patience_s:g} s")
        printed = self._process.stdout.readline().decode()
        return read_report(printed, os.pread(self._complaints.fileno(), 10_000, 0).decode(errors="replace"))

    def close(self) -> None:
        """Kills the sandbox's processes and closes its pipes."""
        if self.is_alive():
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(BrokenPipeError), self._process, self._complaints:
            pass


class SandboxPool:
    def __init__(self, toolkit: Toolkit) -> None:
        self._toolkit = toolkit
        self._places = threading.Semaphore(len(os.sched_getaffinity(0)) + 1)
        self._idle: queue.LifoQueue[Sandbox] = queue.LifoQueue()

    def run(self, job: str, patience_s: float) -> dict[str, Any]:
        """Runs the job in an idle or new sandbox, and returns its report. A sandbox that fails is closed."""
        with self._places:
            sandbox = self._idle_or_new_sandbox()
            try:
                report = sandbox.run(job, patience_s)
            except BaseException as error:
                sandbox.close()
                if isinstance(error, SandboxError) and bubblewrap_fault():
                    raise SandboxError(f"{error}. It used Landlock, because: {bubblewrap_fault()}") from error
                raise
            self._idle.put(sandbox)
            return report

    def _idle_or_new_sandbox(self) -> Sandbox:
        try:
            while not (sandbox := self._idle.get_nowait()).is_alive():
                sandbox.close()
            return sandbox
        except queue.Empty:
            return Sandbox(self._toolkit)
