"""Runs math-verify in supervised processes.

The caller is a threaded Ray worker that may not be forked. It starts one clean process, which imports sympy once
and forks a verifier on request, so replacing a verifier that hung takes milliseconds.
"""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from enum import StrEnum
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil

from verl_brorl.rewards.spec import RewardOptions

QUICK_LANES = 2
MAX_VERIFIERS = 16
_SLOW_AFTER_S = 1.0  # any sooner, and ordinary algebra would keep starting verifiers whose caches are cold
_SLOW_NICENESS = 5  # leaves most of the CPU to the quick requests
_START_TIMEOUT_S = 100
_MAX_EXTENSIONS = 5


class Verdict(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    OVER_LIMIT = "over_limit"
    ERROR = "error"

    @classmethod
    def from_bool(cls, right: bool) -> "Verdict":
        return cls.RIGHT if right else cls.WRONG


class Limits(NamedTuple):
    timeout_s: float = RewardOptions().timeout_s
    memory_mb: int = RewardOptions().memory_mb


def best_verdict(verdicts: list[Verdict]) -> Verdict:
    """Returns RIGHT if any verdict is. Otherwise a check that failed matters more than one that said WRONG."""
    return next((v for v in (Verdict.RIGHT, Verdict.OVER_LIMIT, Verdict.ERROR) if v in verdicts), Verdict.WRONG)


class Verifier:
    """One process, which answers one request at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        if not connection.poll(_START_TIMEOUT_S):
            raise TimeoutError(f"no sign of life in {_START_TIMEOUT_S} s")
        self._process = psutil.Process(int(connection.recv_bytes()))

    def ask(self, task: str, texts: tuple[str, ...], limits: Limits, on_slow: Callable[[], None]) -> Verdict:
        """Sends the process a request, and returns its verdict or OVER_LIMIT. After a second it calls `on_slow`."""
        cpu_before = self._cpu_seconds()
        request = [task, texts, limits.memory_mb, 2 * limits.timeout_s + 1]
        self._connection.send_bytes(json.dumps(request).encode())
        wait_s = limits.timeout_s
        if wait_s > _SLOW_AFTER_S and not self._connection.poll(_SLOW_AFTER_S):
            on_slow()
            self._process.nice(max(self._process.nice(), _SLOW_NICENESS))
            wait_s -= _SLOW_AFTER_S
        for _ in range(1 + _MAX_EXTENSIONS):
            if self._connection.poll(wait_s):
                return Verdict(self._connection.recv_bytes().decode())
            # The verdict is cached, so a machine that stalled must not pass for an answer that hangs.
            if self._cpu_seconds() - cpu_before >= limits.timeout_s / 20:
                break
        return Verdict.OVER_LIMIT

    def _cpu_seconds(self) -> float:
        return sum(self._process.cpu_times()[:2])

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._connection.close()


class VerifierPool:
    """Starts nothing until it is asked. Time spent waiting for a verifier does not count towards the limit."""

    def __init__(self) -> None:
        self._lanes = threading.Semaphore(QUICK_LANES)
        self._slots = threading.Semaphore(MAX_VERIFIERS)
        self._idle: queue.LifoQueue[Verifier] = queue.LifoQueue(QUICK_LANES)
        self._starting = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None

    def ask(self, task: str, texts: tuple[str, ...], limits: Limits) -> Verdict:
        """Returns a verifier's verdict on the texts, for the task "compare" or "parse". Retries once if it dies."""
        with self._slots, contextlib.ExitStack() as lane:
            lane.enter_context(self._lanes)
            verdict = self._ask_verifier(self._idle_or_new_verifier(), task, texts, limits, lane.close)
            # A verifier can die for reasons of its own. Only a second death is put down to the answer.
            return (
                verdict or self._ask_verifier(self._start_verifier(), task, texts, limits, lane.close) or Verdict.ERROR
            )

    def _ask_verifier(
        self, verifier: Verifier, task: str, texts: tuple[str, ...], limits: Limits, leave_lane: Callable[[], None]
    ) -> Verdict | None:
        """Returns this verifier's verdict, or None if it died, and then keeps it for reuse or kills it.

        A slow request leaves its lane, so that the quick ones behind it go on in another verifier.
        """
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(verifier.kill)
            try:
                verdict = verifier.ask(task, texts, limits, leave_lane)
            except (EOFError, OSError, psutil.NoSuchProcess):
                return None
            if verdict is not Verdict.OVER_LIMIT:
                with contextlib.suppress(queue.Full):
                    self._idle.put_nowait(verifier)
                    cleanup.pop_all()
            return verdict

    def _idle_or_new_verifier(self) -> Verifier:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return self._start_verifier()

    def _start_verifier(self) -> Verifier:
        """Starts a verifier, and restarts the fork server if that has died."""
        with self._starting:
            try:
                try:
                    return self._fork_verifier()
                except (EOFError, ConnectionError):  # the server may have been killed since its last use
                    self.close()
                    return self._fork_verifier()
            except (EOFError, OSError, psutil.NoSuchProcess) as error:
                self.close()
                raise RuntimeError(
                    f"the math verifier did not start ({error!r}); its own message, if any, is on stderr. "
                    f"Check that `{sys.executable} -c 'import math_verify'` works on this machine"
                ) from error

    def _fork_verifier(self) -> Verifier:
        """Has the fork server fork a verifier, and returns a handle on it."""
        control = self._control or self._start_server()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(control, [b"."], [theirs.fileno()])
            ours.setblocking(True)  # whatever socket.setdefaulttimeout() says
            connection = Connection(ours.detach())
        return Verifier(connection)

    def _start_server(self) -> socket.socket:
        """Starts the process that forks verifiers, and returns the socket that controls it."""
        control, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "verl_brorl.rewards.math.verifier_process"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
            )
        self._control = control
        return control

    def close(self) -> None:
        """Ends every process. The next request starts new ones."""
        if self._control and self._server:
            self._control.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.wait(1)
            self._server.kill()
        self._control = self._server = None
