"""The first process of a sandbox. It forks a judge for each line of its input, and reads none itself."""

import fcntl
import gc
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from importlib import import_module

from verl_brorl.rewards.sandbox.inside.confinement import compile_filter, confine, die_with_parent, hide_memory
from verl_brorl.rewards.sandbox.inside.judge import LIMITS_IN_ALL, MB, Program, judge
from verl_brorl.rewards.sandbox.inside.link import Failed
from verl_brorl.rewards.sandbox.inside.runner import run
from verl_brorl.rewards.sandbox.inside.small_pytest import expand_cases
from verl_brorl.rewards.sandbox.inside.threads import ThreadLimit

_NO_MORE_JOBS = 2
_JUDGE_BYTES, _INPUT_BYTES = 4096 * MB, 1024 * MB


def serve(mark: str, once: bool) -> None:
    """Judges each job on standard input, or only one with `once`. Each report is a line that starts with `mark`."""
    hide_memory()
    seccomp_filter, threads = compile_filter(), ThreadLimit()
    sys.modules["pytest"] = sys.modules[expand_cases.__module__]  # a program may bring tests of its own, too
    sys.setrecursionlimit(50_000)
    getattr(sys, "set_int_max_str_digits", int)(0)
    gc.freeze()  # keeps the pages shared
    while not (status := _serve_one(mark, seccomp_filter, threads)) and not once:
        pass
    if status and os.waitstatus_to_exitcode(status) != _NO_MORE_JOBS:
        sys.exit(f"the judge ended with {os.waitstatus_to_exitcode(status)}")


def _serve_one(mark: str, seccomp_filter: bytes, threads: ThreadLimit) -> int:
    """Forks a judge for the next job, enforces the thread limit while it runs, and returns its exit status."""
    ours, theirs = os.pipe()  # which closes when the judge and its spawner have ended
    pid = _fork(lambda: _judge_one(mark, seccomp_filter, threads))
    os.close(theirs)
    threads.answer_until_closed(ours)
    os.close(ours)
    return os.waitpid(pid, 0)[1]


def _fork(work: Callable[[], int]) -> int:
    """Runs `work` in a forked process that exits with its result, and returns the pid."""
    if pid := os.fork():
        return pid
    try:
        die_with_parent()
        os._exit(work())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _judge_one(mark: str, seccomp_filter: bytes, threads: ThreadLimit) -> int:
    """Reads one job, judges it under confinement, prints the report, and returns an exit status."""
    threads.leave()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    spawner = _fork(lambda: _spawn_runners(theirs, ours, seccomp_filter))
    theirs.close()
    if not (line := sys.stdin.buffer.readline()):
        return _NO_MORE_JOBS
    job, out = json.loads(line), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # tests may print
    # Tests are a data set's code, and a program's answers can send them into a loop.
    sys.setrecursionlimit(2000)
    own_s = int(LIMITS_IN_ALL * job["timeout_s"]) + 10
    signal.signal(signal.SIGPROF, _fail_on_timer)
    signal.setitimer(signal.ITIMER_PROF, own_s, 0.01)
    confine(seccomp_filter, _JUDGE_BYTES, _INPUT_BYTES, 2 * own_s)
    with redirect_stderr(sys.stdout):
        report = judge(Program(ours, out, job), job)
    signal.setitimer(signal.ITIMER_PROF, 0)
    ours.close()
    os.waitpid(spawner, 0)
    os.write(out, f"{mark}{json.dumps(report)}\n".encode())
    return 0


def _fail_on_timer(*_: object) -> None:
    """Fails the running test. It handles the signal that the judge's CPU time is used up."""
    raise Failed


def _spawn_runners(channel: socket.socket, judges_end: socket.socket, seccomp_filter: bytes) -> int:
    """Starts a runner for each of the judge's requests, after importing the modules that the request names."""
    judges_end.close()
    while request := channel.recv(1024):
        for name in request.decode().split()[1:]:
            with suppress(ImportError):  # then the program's own import fails
                import_module(name)
        _supervise_runner(channel, seccomp_filter)
    return 0


def _supervise_runner(channel: socket.socket, seccomp_filter: bytes) -> None:
    """Forks a runner, sends the judge its files, and kills it when the judge asks.

    The judge is confined, so it can neither make these files nor end a process.
    """
    files = [os.memfd_create("") for _ in range(4)]
    judges_bell, runners_bell = (end.detach() for end in socket.socketpair())
    os.set_blocking(judges_bell, False)
    pid = _fork(lambda: _become_runner([*files, runners_bell], seccomp_filter))
    socket.send_fds(channel, [str(pid).encode()], [*files, judges_bell])
    for descriptor in *files, judges_bell, runners_bell:
        os.close(descriptor)
    channel.recv(32)
    os.kill(pid, signal.SIGKILL)  # one that has begun to exit keeps its status
    channel.send(str(os.waitpid(pid, 0)[1]).encode())


def _become_runner(descriptors: list[int], seccomp_filter: bytes) -> int:
    """Makes these descriptors the process's only ones, runs the program, and returns its exit status."""
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, len(descriptors)) for descriptor in descriptors]
    for number, descriptor in enumerate(moved):
        os.dup2(descriptor, number)
    os.closerange(len(descriptors), 1024)
    try:
        return run(seccomp_filter)
    except BaseException:  # a traceback that nobody reads takes longer than most tests
        return 1
