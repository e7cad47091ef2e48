"""The process that forks verifiers. Its standard input is a socket over which their connections arrive."""

import contextlib
import gc
import json
import logging
import os
import resource
import select
import signal
import socket
import traceback
import warnings
from multiprocessing.connection import Connection

import psutil

from verl_brorl.rewards.math import structures
from verl_brorl.rewards.math.pool import Verdict

_MB = 2**20
# The parser builds its tables as it reads, and sympy imports as it goes. Done once here, every verifier inherits both.
_WARM_UP = [(r"\frac{\sqrt{3}}{2}+2\pi", "x^{2}-3x+1"), (r"(1,2]\cup(3,\infty)", "x<3"), ("y=2x+1", "(1,2,3),(4,5,6)")]


def main() -> None:
    """Warms up sympy, and then forks a verifier for each request until the parent process ends."""
    parent = os.getppid()
    logging.disable(logging.WARNING)  # math-verify warns that its own timeout is off
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    for pair in _WARM_UP:
        structures.equivalent(*pair)
    gc.freeze()  # keeps the pages shared
    control = socket.socket(fileno=0)
    control.setblocking(True)
    try:
        # The socket closes when the parent dies, unless a fork of the parent still holds it.
        while os.getppid() == parent:
            if select.select([control], [], [], 1)[0] and not _fork_verifier(control):
                break
    except OSError:
        traceback.print_exc()
    finally:
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)  # a verifier that is busy would not notice


def _fork_verifier(control: socket.socket) -> bool:
    """Forks a verifier for the next connection that arrives. Returns False once the control socket has closed."""
    _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
    if not descriptors:
        return False
    os.set_blocking(descriptors[0], True)
    with Connection(descriptors[0]) as connection:
        if os.fork() == 0:
            try:
                control.close()
                _serve(connection)
            finally:
                os._exit(0)
    return True


def _serve(connection: Connection) -> None:
    """Answers requests on the connection for ever, each under its limits on CPU time and memory."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    process = psutil.Process()
    connection.send_bytes(str(process.pid).encode())
    while True:
        task, texts, memory_mb, cpu_s = json.loads(connection.recv_bytes())
        # The last resort, should both the caller and the server be killed: the signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        with contextlib.suppress(ValueError, OSError):  # a stricter limit is in force, or the system has none
            ceiling = process.memory_info().vms + int(memory_mb * _MB)
            resource.setrlimit(resource.RLIMIT_AS, (ceiling, resource.getrlimit(resource.RLIMIT_AS)[1]))
        connection.send_bytes(_run_task(task, texts).encode())


def _run_task(task: str, texts: list[str]) -> Verdict:
    """Returns the verdict on whether two texts are equivalent ("compare"), or on whether one can be parsed."""
    try:
        return Verdict.from_bool(
            structures.equivalent(*texts) if task == "compare" else structures.is_understood(*texts)
        )
    except MemoryError:
        return Verdict.OVER_LIMIT
    except Exception:
        return Verdict.ERROR


if __name__ == "__main__":
    main()
