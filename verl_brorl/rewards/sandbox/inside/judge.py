"""Runs a job's tests on its program, and says how many passed."""

import ast
import functools
import json
import os
import random
import re
import select
import socket
import sys
import time
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from verl_brorl.rewards.sandbox.inside.link import TESTS_ACTIONS, Failed, Link
from verl_brorl.rewards.sandbox.inside.outputs import Printouts, same_value
from verl_brorl.rewards.sandbox.inside.runner import read_message, write_message
from verl_brorl.rewards.sandbox.inside.small_pytest import expand_cases, is_fixture

MB = 2**20
OUTPUT_BYTES = 32 * MB
INTERPRETER_MB = 256  # addresses that Python and numpy take before a program asks for any
LIMITS_IN_ALL = 10  # the calls of one test together may take this many time limits
_IDLE_SHARE = 0.05
_RACE_S = 0.03  # several of the scheduler's turns

MOST_TIME_OUTS = 10
_OWN_MODULES = ("tests", "__main__")

Test = Callable[[], bool]


class SandboxFault(BaseException):
    """The sandbox failed, and not the program."""


class Program:
    """The judge's handle on a program. It starts runners, times them, and believes nothing that they say."""

    def __init__(self, spawner: socket.socket, report_pipe: int, job: dict[str, Any]) -> None:
        self._spawner, self._report_pipe, self._job = spawner, report_pipe, job
        self._files: list[int] = []
        self._pid = self.calls = self.time_outs = 0
        self.classes: dict[str, type] = {}  # the tests' own
        self.begin_test()

    def begin_test(self) -> None:
        """Resets the time budget for a new test."""
        self._time_left_s = LIMITS_IN_ALL * self._job["timeout_s"]
        self._watched_since, self._watched_cpu_s = time.monotonic(), 0.0

    def run(self, stdin: str) -> str:
        """Runs the program as a script on this input, and returns what it prints. Raises `Failed` if it fails."""
        self.calls += 1
        self._start_runner(stdin, is_script=True)
        self._wait_within_limit()  # its exit closes the bell
        size = os.fstat(self._stdout).st_size
        printed = os.pread(self._stdout, size, 0).decode(errors="replace")
        if self.stop() or size >= OUTPUT_BYTES:
            raise Failed
        return printed

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function of the program and returns its value. Calls share one runner for as long as it lives."""
        self.calls += 1
        if not self._pid:
            self._start_runner("", is_script=False)
            self._link = Link(self._exchange, TESTS_ACTIONS, self.classes)
            self._await_message()
        return self._link.ask("call by name", name, kwargs, *args)

    def stop(self) -> int:
        """Stops the runner process, if there is one, and returns its exit status."""
        if not self._pid:
            return 0
        self._pid = 0
        status = self._ask_spawner("stop")
        while self._files:
            os.close(self._files.pop())
        return status

    def _ask_spawner(self, request: str) -> int:
        """Asks the spawner to start or stop a runner, and returns the runner's pid or exit status."""
        with suppress(OSError, ValueError):
            os.write(self._spawner.fileno(), request.encode())
            number, files, *_ = socket.recv_fds(self._spawner, 32, 5)
            self._files += files
            return int(number)
        raise SandboxFault("the spawner died")

    def _start_runner(self, stdin: str, is_script: bool) -> None:
        """Starts a fresh runner process with the program and its input, and waits until it has confined itself."""
        self.stop()
        order = {"sources": self._job["sources"], "is_script": is_script, "output_bytes": OUTPUT_BYTES}
        order |= {"memory_bytes": int((self._job["memory_mb"] + INTERPRETER_MB) * MB), "classes": list(self.classes)}
        self._pid = self._ask_spawner(" ".join(["start", *self._job["preload"]]))
        try:
            source, self._stdout, _, self._mailbox, self._bell = self._files
            os.pwrite(source, stdin.encode(errors="replace"), 0)
            write_message(self._mailbox, order)
            os.write(self._bell, b".")
            select.select([self._bell], [], [])
            if not os.read(self._bell, 1):
                raise SandboxFault("a runner could not confine itself")
        except Exception as error:
            raise SandboxFault(f"a runner did not start: {error!r}") from error
        self._watched_since, self._watched_cpu_s = time.monotonic(), 0.0

    def _exchange(self, message: Any) -> Any:
        """Sends the runner a message, and returns its reply."""
        if not self._pid:  # a test has kept an object of a runner that has ended
            raise Failed
        write_message(self._mailbox, message)
        os.write(self._bell, b".")
        self._await_message()
        return read_message(self._mailbox, OUTPUT_BYTES)

    def _await_message(self) -> None:
        """Waits until the runner signals a message. Raises `Failed` if it ends or runs out of time."""
        self._wait_within_limit()
        if not os.read(self._bell, 1):
            raise Failed

    def _wait_within_limit(self) -> None:
        """Waits until the runner signals or exits.

        Raises `Failed` if it runs out of time. It is charged CPU time, so that a busy machine fails no program. One
        that sleeps is charged by the clock.
        """
        limit_s, news = self._job["timeout_s"], select.poll()
        news.register(self._bell, select.POLLIN)
        news.register(self._report_pipe, 0)  # which has news only when nobody reads it any more
        last, allowed_s = self._runner_cpu_seconds(), limit_s
        while True:
            events = dict(news.poll(50))
            if self._report_pipe in events:
                raise SandboxFault("the process that asked has ended")
            used, last = (now := self._runner_cpu_seconds()) - last, now
            allowed_s -= used
            self._time_left_s -= used
            self._watched_cpu_s += used
            if self._time_left_s <= 0 or (not events and (allowed_s <= 0 or self._has_slept(limit_s))):
                self.time_outs += 1
                raise Failed
            if events:
                return

    def _has_slept(self, limit_s: float) -> bool:
        """Returns whether the runner has been idle for `limit_s`, and not merely starved of CPU.

        A starved program uses little CPU time too. But if we compete with it, it gets about as much as we do.
        """
        if (waited_s := time.monotonic() - self._watched_since) < limit_s:
            return False
        is_idle = self._watched_cpu_s < _IDLE_SHARE * waited_s
        theirs, ours = self._runner_cpu_seconds(), time.process_time()
        while is_idle and time.process_time() - ours < _RACE_S:
            is_idle = (
                self._runner_cpu_seconds() - theirs < _IDLE_SHARE * _RACE_S
                and not select.select([self._bell], [], [], 0)[0]
            )
        self._watched_since, self._watched_cpu_s = time.monotonic(), 0.0
        return is_idle

    def _runner_cpu_seconds(self) -> float:
        with suppress(OSError):
            return time.clock_gettime(~self._pid << 3 | 2)  # the id that clock_getcpuclockid gives
        raise SandboxFault("this kernel does not show a process's CPU time")


def judge(program: Program, job: dict[str, Any]) -> dict[str, Any]:
    """Runs the job, and returns a report with the value of its `call` or the number of its `tests` that passed.

    Those that passed without running the program, such as a helper's definition, are also counted as `idle`.
    """
    report: dict[str, Any] = {"passed": 0, "idle": 0, "value": None}
    if "call" in job:
        with suppress(Exception, Failed):
            report["value"] = float(program.call(*job["call"]))
    if "tests" in job:
        for tests in _test_interpretations(program, json.loads(job["tests"]), job["tests_imports"]):
            counts = _run_tests(program, tests, job["all_tests"])
            if counts["passed"] > report["passed"]:
                report |= counts
            if counts["passed"] == len(tests):
                break
    program.stop()
    return report | {"timed_out": bool(program.time_outs)}


def _run_tests(program: Program, tests: list[Test], all_tests: bool) -> dict[str, int]:
    """Runs the tests, up to the first failure unless `all_tests`, and counts the passed and the idle ones."""
    report = {"passed": 0, "idle": 0}
    for test in tests:
        program.begin_test()
        calls = program.calls
        try:
            passed = bool(test())
        except (Exception, SystemExit):
            passed = False
        except Failed:
            passed = False
            program.stop()
        report["passed"] += passed
        report["idle"] += passed and program.calls == calls
        if not (passed or all_tests) or program.time_outs >= MOST_TIME_OUTS:
            break
    program.stop()
    return report


def _test_interpretations(program: Program, tests: dict[str, Any], imports: str) -> Iterator[list[Test]]:
    """Yields the list of tests for each way in which they can be read. A program must pass all in one way."""
    if "assertions" in tests:
        yield list(map(_Assertions(program, tests, imports).test, tests["assertions"]))
        return
    inputs, outputs = tests["inputs"], tests["outputs"]
    if not tests.get("fn_name"):
        printouts = Printouts(inputs, outputs)
        yield [functools.partial(_prints_expected, program, printouts, number) for number in range(len(inputs))]
        return
    # Some sources wrap every expected value in a list.
    wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
    readings = [inputs]
    if not tests.get("text_keys") and any(any(map(_has_number_keys, each)) for each in inputs if type(each) is list):
        readings.insert(0, [list(map(_with_number_keys, each)) for each in json.loads(json.dumps(inputs))])
    for reading in readings:
        yield [functools.partial(_returns_expected, program, tests, *pair, wrapped) for pair in zip(reading, outputs)]  # noqa: B905


class _Assertions:
    """A gold's assertions. In their shared globals, each of the program's functions is a call to the runner."""

    def __init__(self, program: Program, tests: dict[str, Any], imports: str) -> None:
        self._program, self._tests, self._imports = program, tests, imports
        self._functions = {name: functools.partial(self._call_program, name) for name in tests["functions"]}
        self._names: dict[str, Any] = {}

    def test(self, source: str) -> Test:
        """Returns a test that runs this source of assertions."""
        return functools.partial(self._run_assertions, source)

    @functools.cached_property
    def _called_names(self) -> set[str]:
        """Returns the names of the functions that the assertions call."""
        nodes = (node for source in self._tests["assertions"] for node in ast.walk(ast.parse(source)))
        return {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}

    def _call_program(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function of the program, after registering the tests' own classes, whose objects are copied."""
        classes = [kind for kind in self._names.values() if type(kind) is type]
        self._program.classes.update({kind.__name__: kind for kind in classes if kind.__module__ in _OWN_MODULES})
        return self._program.call(name, *args, **kwargs)

    def _run_assertions(self, source: str) -> bool:
        """Runs the source and any tests that it only defines. Returns whether all pass, or raises as they do."""
        random.seed(0)  # equal programs get equal verdicts
        names, tree = self._names, ast.parse(source)
        if not names:
            names["__name__"] = "tests"
            exec(self._imports, names)
            exec(self._tests.get("starter", ""), names)
            names.update(self._functions, __name__="__main__")
            sys.modules["solution"] = types.ModuleType("solution")  # from which a module of tests imports
            vars(sys.modules["solution"]).update(self._functions)
        exec(self._tests.get("setup", ""), names)
        if "unittest" in source:
            vars(import_module("unittest")).update(main=lambda *_, **__: None)  # we run its cases, below
        for place, node in enumerate(tree.body):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare):  # it lacks only the word `assert`
                tree.body[place] = ast.copy_location(ast.Assert(node.value), node)
        exec(compile(tree, "<test>", "exec"), names)
        return all(_run_to_completion(test()) is not False for node in tree.body for test in self._uncalled_tests(node))

    def _uncalled_tests(self, node: ast.stmt) -> Iterator[Callable[[], Any]]:
        """Yields the tests that this statement only defines, for a runner such as pytest to find."""
        if isinstance(node, ast.ClassDef):
            kind = self._names[node.name]
            methods = [name for name in dir(kind) if name.startswith("test")]
            if hasattr(kind, "defaultTestResult"):
                unittest = import_module("unittest")
                yield lambda: unittest.TestSuite(map(kind, methods)).run(unittest.TestResult()).wasSuccessful()
            elif node.name.startswith("Test"):
                for name in methods:
                    if hasattr(owner := kind(), "setup_method"):
                        owner.setup_method(*[name][: owner.setup_method.__code__.co_argcount - 1])
                    yield from expand_cases(
                        getattr(owner, name), functools.partial(self._resolve_argument, owner), owner
                    )
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            needed = [argument.arg for argument in node.args.args[: len(node.args.args) - len(node.args.defaults)]]
            asserts = any(isinstance(each, ast.Assert) for each in ast.walk(node))
            is_test = node.name.startswith("test") or (asserts and (not needed or node.name == "check"))
            # A caller may itself never be called.
            if is_test and not is_fixture(self._names[node.name]) and not (needed and node.name in self._called_names):
                yield from expand_cases(self._names[node.name], functools.partial(self._resolve_argument, None))

    def _resolve_argument(self, owner: Any, name: str) -> Any:
        """Returns the fixture of this name, or else the program's function, as in HumanEval's `check(candidate)`."""
        found = getattr(owner, name, self._names.get(name))
        return found if is_fixture(found) else self._functions.get(name, next(iter(self._functions.values())))


def _run_to_completion(outcome: Any) -> Any:
    """Runs a coroutine or a generator to its end and returns its value. Any other outcome is returned as it is."""
    try:
        while isinstance(outcome, (types.CoroutineType, types.GeneratorType)):
            outcome.send(None)
    except StopIteration as stop:
        return stop.value
    return outcome


def _returns_expected(program: Program, tests: dict[str, Any], given: Any, expected: Any, wrapped: bool) -> bool:
    """Returns whether the program's function gives the expected value for these arguments."""
    name, same = tests["fn_name"], functools.partial(same_value, text_keys=bool(tests.get("text_keys")))
    if isinstance(given, str):  # as in LiveCodeBench: a line of JSON for each argument
        return same(program.call(name, *map(json.loads, given.strip().split("\n"))), json.loads(expected))
    value = program.call(name, *given)
    return same(value, expected) or (wrapped and same(value, expected[0]))


def _has_number_keys(argument: Any) -> bool:
    """Returns whether the argument is a dict whose keys may be integers that JSON has turned into text."""
    return bool(isinstance(argument, dict) and argument and all(re.fullmatch(r"0|-?[1-9]\d*", key) for key in argument))


def _with_number_keys(argument: Any) -> Any:
    """Returns a dict whose keys are integers as text with integer keys, and any other argument as it is."""
    return {int(key): value for key, value in argument.items()} if _has_number_keys(argument) else argument


def _prints_expected(program: Program, printouts: Printouts, number: int) -> bool:
    """Returns whether the program prints the expected output for the input of this test."""
    return printouts.match(program.run(printouts.inputs[number]), number)
