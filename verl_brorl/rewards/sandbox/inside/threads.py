"""The limit on threads. Each takes one of the node's process ids, which all programs and the training share.

The kernel's own limit exempts root, and counts all of a user's processes. So the kernel asks the server instead,
whenever a thread starts or ends.
"""

import errno
import fcntl
import os
import re
import select
import struct
from contextlib import suppress
from typing import Optional

from verl_brorl.rewards.sandbox.inside.confinement import call_number, has_thread, listen_for_threads

MOST_THREADS = 128  # that one process has started and that still run
_RECEIVE, _SEND, _CONTINUE, _REQUEST_BYTES = 0xC0502100, 0xC0182101, 1, 80  # from seccomp.h
_FIRST_KERNEL = (5, 5)  # that can let a call continue


class ThreadLimit:
    """A limit on the threads of all later forks of this process, where the kernel and libseccomp can ask."""

    def __init__(self) -> None:
        self._listener: Optional[int] = None  # noqa: UP045
        if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= _FIRST_KERNEL:
            with suppress(OSError):  # as in a container that has a listener of its own
                self._listener = listen_for_threads()
        self._exit = call_number("exit")
        # By process: how many threads it has started, and those among them that have asked to end.
        self._started: dict[int, int] = {}
        self._ending: dict[int, set[int]] = {}

    def leave(self) -> None:
        """Closes the listener in a forked process, which must not approve its own threads."""
        if self._listener is not None:
            os.close(self._listener)

    def answer_until_closed(self, pipe: int) -> None:
        """Allows or refuses each start of a thread, by the limit, until the other end of the pipe is closed."""
        if self._listener is None:
            return
        news = select.poll()
        news.register(self._listener, select.POLLIN)
        news.register(pipe, 0)
        while pipe not in dict(news.poll()):
            with suppress(FileNotFoundError, InterruptedError):  # the thread that asked was interrupted or killed
                fcntl.ioctl(self._listener, _RECEIVE, request := bytearray(_REQUEST_BYTES))
                ticket, thread, _, call = struct.unpack_from("QIIi", request)
                process = self._find_process(thread)
                is_allowed = call == self._exit or self._count_running_threads(process) < MOST_THREADS
                error, flags = (0, _CONTINUE) if is_allowed else (-errno.EAGAIN, 0)
                fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", ticket, 0, error, flags))
                if call == self._exit:
                    self._ending[process].add(thread)
                elif is_allowed:
                    self._started[process] += 1
        self._started, self._ending = {}, {}

    def _find_process(self, thread: int) -> int:
        """Returns the id of the thread's process. One that asks for the first time has one thread, with its own id."""
        for process in list(self._started):
            if has_thread(process, thread):
                return process
            if not has_thread(process, process):
                del self._started[process], self._ending[process]
        self._started[thread], self._ending[thread] = 0, set()
        return thread

    def _count_running_threads(self, process: int) -> int:
        ended = {thread for thread in self._ending[process] if not has_thread(process, thread)}
        self._ending[process] -= ended
        self._started[process] -= len(ended)
        return self._started[process]
