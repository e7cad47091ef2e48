"""The process that runs a model's program: once as a script, or as functions that the judge calls."""

import ast
import atexit
import builtins
import gc
import io
import json
import os
import resource
import sys
import threading
import types
from contextlib import suppress
from typing import Any

from verl_brorl.rewards.sandbox.inside.confinement import confine
from verl_brorl.rewards.sandbox.inside.link import PROGRAMS_ACTIONS, Failed, Link
from verl_brorl.rewards.sandbox.inside.threads import MOST_THREADS

# Messages lie in a file, so that neither side can block the other. A byte on the bell says that one is there.
MAILBOX, BELL = 3, 4
_STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_STREAMS |= {f"{folder}/fd/{number}": number for folder in ("/dev", "/proc/self") for number in range(3)}


def read_message(mailbox: int, most: int) -> Any:
    """Returns the JSON message in the mailbox file, of which it reads at most `most` bytes."""
    return json.loads(os.pread(mailbox, min(most, os.fstat(mailbox).st_size), 0))


def write_message(mailbox: int, message: Any) -> None:
    """Replaces the content of the mailbox file with the message as JSON."""
    os.ftruncate(mailbox, 0)
    os.pwrite(mailbox, json.dumps(message).encode(), 0)


def run(seccomp_filter: bytes) -> int:
    """Confines this process, runs the program that the judge sends, and returns the exit status.

    The first byte on the bell tells the judge that every later failure is the program's.
    """
    os.read(BELL, 1)
    order = read_message(MAILBOX, sys.maxsize)
    confine(seccomp_filter, order["memory_bytes"], order["output_bytes"])
    os.write(BELL, b".")
    gc.freeze()
    _patch_for_contest_programs(order["memory_bytes"])
    name = "__main__" if order["is_script"] else "solution"
    sys.modules[name] = types.ModuleType(name)
    names, sys.argv = vars(sys.modules[name]), ["solution.py"]
    names.update(__file__=os.path.abspath(sys.argv[0]), __builtins__=builtins)
    try:
        for source in order["sources"]:
            exec(_compile_program(source), names)
        if not order["is_script"]:
            _answer_calls(names, order["classes"])
    except SystemExit as stop:
        if stop.code:
            return 1
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    atexit._run_exitfuncs()
    # As at Python's own exit, which would take longer than most tests.
    _flush_files()
    del sys.modules[name], names
    gc.collect()
    _flush_files()
    return 0


def _patch_for_contest_programs(memory_bytes: int) -> None:
    """Patches the standard library so that what contest programs do works here, such as opening /dev/stdin.

    Their requests for limits and stack sizes are cut to our limits, which the kernel enforces.
    """
    set_limit, set_stack, open_file = resource.setrlimit, threading.stack_size, open

    def setrlimit(kind: int, limits: Any) -> None:
        with suppress(ValueError):  # above the ceiling, at which it already is
            set_limit(kind, limits)

    def stack_size(size: int = 0) -> int:
        # Where the server cannot count threads, the limit on memory then bounds them.
        return set_stack(size and min(max(size, memory_bytes // MOST_THREADS), memory_bytes // 3))

    def open_also_streams(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, (str, os.PathLike)):
            number = 2 if str(file) == os.devnull and "r" not in mode else _STREAMS.get(str(file))
            file = file if number is None else os.dup(number)
        return open_file(file, mode, *args, **kwargs)

    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    vars(builtins).update(exit=sys.exit, quit=sys.exit, open=open_also_streams)
    vars(io).update(open=open_also_streams)
    vars(resource).update(setrlimit=setrlimit)
    vars(threading).update(stack_size=stack_size)


def _flush_files() -> None:
    """Flushes standard output and every file that the program has left open."""
    files = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase.__mro__[1])]  # faster than the ABC
    for file in sys.stdout, sys.__stdout__, *files:
        with suppress(ValueError, AttributeError):  # closed, detached or None
            file.flush()  # type: ignore[union-attr]


def _compile_program(source: str) -> types.CodeType:
    """Compiles the source, wrapped in a function if it does not compile at the top level."""
    tree = ast.parse(source)
    try:
        return compile(tree, "<program>", "exec", dont_inherit=True)
    except SyntaxError:  # APPS wraps its programs in a function, so many of them `return` at the top level
        wrapper: Any = ast.parse("def __program(): pass\n__program()")
        wrapper.body[0].body = [node for node in tree.body if not isinstance(node, ast.ImportFrom)]
        wrapper.body[:0] = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
        return compile(wrapper, "<program>", "exec", dont_inherit=True)


def _answer_calls(names: dict[str, Any], classes: list[str]) -> None:
    """Serves the judge's calls to the program's functions until the process is ended."""

    def call_by_name(name: str, keywords: dict[str, Any], *args: Any) -> Any:
        if hasattr(names.get("Solution"), name):
            return getattr(names["Solution"](), name)(*args, **keywords)
        if name not in names:
            raise Failed
        return names[name](*args, **keywords)

    own = {name: names.get(name) or type(name, (), {}) for name in classes}
    link = Link(_exchange, PROGRAMS_ACTIONS | {"call by name": call_by_name}, own)
    message = None
    while True:
        message = link.answer(_exchange(message))


def _exchange(message: Any) -> Any:
    """Sends the judge a message, and returns its next one."""
    write_message(MAILBOX, message)
    os.write(BELL, b".")
    if not os.read(BELL, 1):
        raise Failed
    return read_message(MAILBOX, sys.maxsize)
