"""The judge's handle on a program. It starts runners, times them, and believes nothing that they say."""

import os
import select
import socket
import time
from contextlib import suppress
from typing import Any

from verl_brorl.rewards.sandbox.inside.link import TESTS_ACTIONS, Failed, Link
from verl_brorl.rewards.sandbox.inside.runner import read_mail, write_mail

MB = 2**20
OUTPUT_BYTES = 32 * MB
INTERPRETER_MB = 256  # addresses that Python and numpy take before a program asks for any
LIMITS_IN_ALL = 10  # the calls of one test together may take this many time limits
_IDLE_SHARE = 0.05
_RACE_S = 0.03  # several of the scheduler's turns


class SandboxFault(BaseException):
    pass


class Program:
    def __init__(self, spawner: socket.socket, report_pipe: int, job: dict[str, Any]) -> None:
        self._spawner, self._report_pipe, self._job = spawner, report_pipe, job
        self._files: list[int] = []
        self._pid = self.calls = self.time_outs = 0
        self.classes: dict[str, type] = {}  # the tests' own
        self.begin_test()

    def begin_test(self) -> None:
        self._time_left_s = LIMITS_IN_ALL * self._job["timeout_s"]
        self._watched_since, self._watched_cpu_s = time.monotonic(), 0.0

    def run(self, stdin: str) -> str:
        """What it prints as a script."""
        self.calls += 1
        self._start(stdin, is_script=True)
        self._wait()  # its exit closes the bell
        size = os.fstat(self._stdout).st_size
        printed = os.pread(self._stdout, size, 0).decode(errors="replace")
        if self.stop() or size >= OUTPUT_BYTES:
            raise Failed
        return printed

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls share one runner for as long as it lives."""
        self.calls += 1
        if not self._pid:
            self._start("", is_script=False)
            self._link = Link(self._exchange, TESTS_ACTIONS, self.classes)
            self._hear_bell()
        return self._link.ask("call by name", name, kwargs, *args)

    def stop(self) -> int:
        """The runner's exit status."""
        if not self._pid:
            return 0
        self._pid = 0
        status = self._ask_spawner("stop")
        while self._files:
            os.close(self._files.pop())
        return status

    def _ask_spawner(self, request: str) -> int:
        with suppress(OSError, ValueError):
            os.write(self._spawner.fileno(), request.encode())
            number, files, *_ = socket.recv_fds(self._spawner, 32, 5)
            self._files += files
            return int(number)
        raise SandboxFault("the spawner died")

    def _start(self, stdin: str, is_script: bool) -> None:
        self.stop()
        order = {"sources": self._job["sources"], "is_script": is_script, "output_bytes": OUTPUT_BYTES}
        order |= {"memory_bytes": int((self._job["memory_mb"] + INTERPRETER_MB) * MB), "classes": list(self.classes)}
        self._pid = self._ask_spawner(" ".join(["start", *self._job["preload"]]))
        try:
            source, self._stdout, _, self._mailbox, self._bell = self._files
            os.pwrite(source, stdin.encode(errors="replace"), 0)
            write_mail(self._mailbox, order)
            os.write(self._bell, b".")
            select.select([self._bell], [], [])
            if not os.read(self._bell, 1):
                raise SandboxFault("a runner could not confine itself")
        except Exception as error:
            raise SandboxFault(f"a runner did not start: {error!r}") from error
        self._watched_since, self._watched_cpu_s = time.monotonic(), 0.0

    def _exchange(self, message: Any) -> Any:
        if not self._pid:  # a test has kept an object of a runner that has ended
            raise Failed
        write_mail(self._mailbox, message)
        os.write(self._bell, b".")
        self._hear_bell()
        return read_mail(self._mailbox, OUTPUT_BYTES)

    def _hear_bell(self) -> None:
        self._wait()
        if not os.read(self._bell, 1):
            raise Failed

    def _wait(self) -> None:
        """Charges CPU time, so that a busy machine fails no program. One that sleeps is charged by the clock."""
        limit_s, news = self._job["timeout_s"], select.poll()
        news.register(self._bell, select.POLLIN)
        news.register(self._report_pipe, 0)  # which has news only when nobody reads it any more
        last, allowed_s = self._cpu_s(), limit_s
        while True:
            events = dict(news.poll(50))
            if self._report_pipe in events:
                raise SandboxFault("the process that asked has ended")
            used, last = (now := self._cpu_s()) - last, now
            allowed_s -= used
            self._time_left_s -= used
            self._watched_cpu_s += used
            if self._time_left_s <= 0 or (not events and (allowed_s <= 0 or self._has_slept(limit_s))):
                self.time_outs += 1
                raise Failed
            if events:
                return

    def _has_slept(self, limit_s: float) -> bool:
        """A starved program uses little CPU time too. But if we compete with it, it gets about as much as we do."""
        if (waited_s := time.monotonic() - self._watched_since) < limit_s:
            return False
        is_idle = self._watched_cpu_s < _IDLE_SHARE * waited_s
        theirs, ours = self._cpu_s(), time.process_time()
        while is_idle and time.process_time() - ours < _RACE_S:
            is_idle = self._cpu_s() - theirs < _IDLE_SHARE * _RACE_S and not select.select([self._bell], [], [], 0)[0]
        self._watched_since, self._watched_cpu_s = time.monotonic(), 0.0
        return is_idle

    def _cpu_s(self) -> float:
        with suppress(OSError):
            return time.clock_gettime(~self._pid << 3 | 2)  # the id that clock_getcpuclockid gives
        raise SandboxFault("this kernel does not show a process's CPU time")
