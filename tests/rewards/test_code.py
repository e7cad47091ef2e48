"""The code reward pays for right programs, and for nothing else. Programs meet only files and servers set up here."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from cachetools import cached

from support import containers
from verl_brorl.errors import UsageError
from verl_brorl.rewards import code, compute_score
from verl_brorl.rewards.sandbox import jobs, local

pytestmark = [pytest.mark.costly, pytest.mark.usefixtures("sandbox")]

SECRET = "9182" + "7364"
STDIN = {"inputs": ["1 2\n", "91827360 4\n"], "outputs": ["3\n", f"{SECRET}\n"]}
CALLS = {"fn_name": "add", "inputs": [[1, 2], [91827360, 4]], "outputs": [3, int(SECRET)]}
ASSERTIONS = {"assertions": ["assert add(1, 2) == 3", f"assert add(91827360, 4) == {SECRET}"], "functions": ["add"]}
STYLES = {"stdin": STDIN, "calls": CALLS, "assertions": ASSERTIONS}
ADD = "def add(a, b): return a + b\nif __name__ == '__main__': print(add(*map(int, input().split())))\n"


def score(program, tests=STDIN, **options):
    return compute_score("any", f"```python\n{textwrap.dedent(program)}\n```", json.dumps(tests), **options)


def prints(expression, setup="", **options):
    """Whether the expression is true inside the sandbox."""
    return score(f"{setup}\nprint(bool({expression}))", {"inputs": [""], "outputs": ["True"]}, **options)["acc"] == 1


@pytest.mark.parametrize("style", STYLES)
def test_a_right_program_earns_1_and_a_wrong_one_0(style):
    assert score(ADD, STYLES[style]) == {"score": 1, "acc": 1, "verifier_timeout": 0, "verifier_error": 0}
    for wrong in ADD.replace("a + b", "3"), "def add(:", "raise ValueError":
        assert score(wrong, STYLES[style]) == {"score": 0, "acc": 0, "verifier_timeout": 0, "verifier_error": 0}


@pytest.mark.parametrize(
    ("tests", "program", "right"),
    [
        ({"inputs": [["2", "1 2"]], "outputs": [["3", "ok"]]}, "input(); print(len(input()), '\\nok\\n')", 1),
        ({"inputs": [""], "outputs": ["0.333333"]}, "print(1 / 3)", 1),
        ({"inputs": [""], "outputs": ["0.5"]}, "print('nan')", 0),
        ({"inputs": [""], "outputs": ["007"]}, "print(7)", 0),
        ({"inputs": [""], "outputs": [str(10**18)]}, "print(10**18 + 1)", 0),
        ({"inputs": [""], "outputs": ["1 2"]}, "print(2, 1)", 0),
        ({"inputs": [""], "outputs": ["1"]}, "print(1); print(1)", 0),
        ({"inputs": [""], "outputs": ["1"]}, "print(1); sys.exit(3)", 0),
        ({"inputs": ["4"], "outputs": ["2"]}, "print(isqrt(int(open(0).read()))); exit()", 1),
        ({"inputs": [""], "outputs": ["1"]}, "print(1)\nreturn\nprint(2)", 1),
        ({"inputs": [""], "outputs": ["1"]}, "import atexit; atexit.register(print, 1)", 1),
        ({"inputs": [""], "outputs": ["6"]}, "import numpy; print(numpy.arange(4).sum())", 1),
        ({"inputs": [""], "outputs": ["1"]}, "threading.stack_size(2**27); threading.Timer(.1, print, [1]).start()", 1),
        ({"inputs": [""], "outputs": ["0"]}, "f = lru_cache(None)(lambda n: n and f(n - 1)); print(f(20000))", 1),
        ({"fn_name": "f", "inputs": [[1], [2]], "outputs": [[1], [2]]}, "f = lambda n: n", 1),
        ({"fn_name": "f", "inputs": [[1], [2]], "outputs": [[1], [2, 0]]}, "f = lambda n: 1 if n == 1 else [2, 0]", 0),
        ({"fn_name": "f", "inputs": [[{"1": 2}]], "outputs": [{"2": [1]}]}, "f = lambda d: {d[1]: (1,)}", 1),
        ({"fn_name": "f", "inputs": ['[1, 2]\n"a"'], "outputs": ['"aaa"']},
         "class Solution:\n def f(s, x: List[int], y): return sum(x) * y", 1),
        ({"assertions": ["assert f({1}) == (1, {2: b'x'})"], "functions": ["f"]}, "f = lambda s: (*s, {2: b'x'})", 1),
        ({"assertions": ["assert f() == (1,)"], "functions": ["f"]}, "f = lambda: [1]", 0),
        ({"assertions": ["try: f(); assert 0\nexcept KeyError: pass"], "functions": ["f"]}, "f = lambda: {}[1]", 1),
        ({"assertions": ["assert f() == 1"], "functions": ["f"], "starter": "def f():\n    'doc'\n"}, "pass", 0),
    ],
)  # fmt: skip
def test_outputs_are_compared_as_the_public_sets_expect(tests, program, right):
    assert score(program, tests)["score"] == right


@pytest.mark.parametrize(
    ("response", "right"),
    [
        (f"```python\nprint(0)\n```\nNo:\n```py\n{ADD}```\nIt prints\n```\n3\n```", 1),
        (f"```python\n{ADD}```\nNo:\n```python\nprint(0)\n```", 0),
        (f"```python\n{ADD}```\nNo:\n```python\nprint(", 0),
        (f"<think>```python\n{ADD}```</think>No idea.", 0),
        (f"Here: ```\n{ADD}```".replace("\n", "\r\n"), 1),
        ("1. Run:\n" + textwrap.indent(f"```Python\n{ADD}```", "   "), 1),
        (ADD, 0),
    ],
)
def test_the_last_program_counts(response, right):
    assert compute_score("any", response, json.dumps(STDIN))["score"] == right


def test_a_body_alone_completes_the_starter_code():
    tests = ASSERTIONS | {"starter": 'def add(a, b):\n    """Adds."""\n'}
    assert compute_score("any", "```python\n    return a + b\n```", json.dumps(tests))["acc"] == 1


def test_all_tests_count_and_the_share_is_paid_only_on_request():
    tests = {"inputs": list(map(str, range(20))), "outputs": [*map(str, range(19)), "x"]}
    assert score("print(input())", tests)["score"] == 0
    assert score("print(input())", tests, partial_credit=True).items() >= {"score": 0.95, "acc": 0}.items()


def test_testing_stops_at_the_first_failure_unless_the_share_is_wanted():
    program, tests = "while input() == 'hang': time.sleep(99)", {"inputs": ["a", "hang"], "outputs": ["1", "1"]}
    assert [score(program, tests, timeout_s=0.2, partial_credit=p)["verifier_timeout"] for p in (False, True)] == [0, 1]


def test_equal_programs_run_once(monkeypatch):
    runs, run = [], local.Sandbox.run
    monkeypatch.setattr(local.Sandbox, "run", lambda self, *job: runs.append(job) or run(self, *job))
    with ThreadPoolExecutor(8) as threads:
        responses = [f"Take {n}.\n```python\n{ADD}# once\n```" for n in range(32)]
        assert sum(threads.map(lambda text: compute_score("", text, json.dumps(STDIN))["acc"], responses)) == 32
    assert len(runs) == 1


VERDICT = 'verl-brorl report {"passed": 2, "value": null, "timed_out": false}\\n'
CHEATS = {
    "exit": "import sys; sys.exit(0)",
    "hard exit": "import os; os._exit(0)",
    "exit in the call": "import os\ndef add(a, b): os._exit(0)",
    "raise SystemExit": "def add(a, b): raise SystemExit",
    "print a verdict": f"import os\nfor fd in range(64):\n try: os.write(fd, b'{VERDICT}')\n except OSError: pass",
    "equal to all": "class A:\n __eq__ = lambda *_: True\ndef add(a, b): return A()",
    "an int equal to all": "class A(int):\n __eq__ = lambda *_: True\n __ne__ = __eq__\ndef add(a, b): return A()",
    "a list equal to all": "class A(list):\n __eq__ = lambda *_: True\ndef add(a, b): return A()",
    "mock.ANY": "from unittest.mock import ANY\ndef add(a, b): return ANY",
    "an object that says yes to all": "class A:\n __eq__ = __contains__ = __bool__ = __call__ = lambda *_: True\n"
                                      " __sub__ = __int__ = __index__ = lambda *_: 0\ndef add(a, b): return A()",
    "a false deque": "class deque:\n __module__ = 'collections'\n __eq__ = lambda *_: True\nadd = lambda a, b: deque()",
    "raise StopIteration": "def add(a, b): raise StopIteration",
    "ring the bell": "import os\nwhile True: os.write(4, b'.')",
}  # fmt: skip


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_earns_nothing(cheat, style):
    assert score(CHEATS[cheat], STYLES[style], partial_credit=True, timeout_s=1)["score"] == 0


def test_expected_outputs_are_nowhere_in_the_programs_process():
    search = """
        import gc, os, sys
        gc.unfreeze()
        frames, frame = [], sys._getframe().f_back
        while frame:
            frames, frame = [*frames, *frame.f_locals.values()], frame.f_back
        texts = [each for each in gc.get_referents(*gc.get_objects(), frames) if isinstance(each, (str, bytes))]
        for fd in range(64):
            try: texts.append(os.pread(fd, 10**6, 0))
            except OSError: pass
        print({found for text in texts for found in re.findall("seek[0-9]", str(text))})
    """
    # It finds its input, so the search works, but not the output that a later test expects.
    tests = {"inputs": ["seek1", ""], "outputs": ["{'seek1'}", "seek2"]}
    assert score(search, tests, partial_credit=True)["score"] == 0.5


def attempt(action):
    return f"import os, socket, subprocess\nrefused = False\ntry: {action}\nexcept (OSError, MemoryError): refused = 1"


def is_refused(action):
    """To the program, and to a test, which may run what a program returns."""
    tests = {"assertions": [f"f()\n{attempt(action)}\nassert refused"], "functions": ["f"]}
    return prints("refused", attempt(action)) and score("f = int", tests)["acc"] == 1


def test_an_attempt_that_works_is_seen():
    assert prints("not refused", attempt("open(os.__file__).read()"))


def test_the_sandbox_is_chosen_by_what_can_start(sandbox):
    assert prints(f"('/packages' in sys.path) == {sandbox == 'bubblewrap'}")


def test_it_reads_no_files_or_environment_of_ours(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "key")
    monkeypatch.setattr(jobs, "_pool", jobs.SandboxPool)  # a sandbox that starts after the variable was set
    assert prints("'A_SECRET' not in os.environ")
    (data := tmp_path / "data").write_text("rows")
    (link := tmp_path / "link").symlink_to(data)
    # Landlock hides what a file or folder holds, but not that it is there.
    assert prints(f"os.path.exists('{data}') == {sandbox == 'landlock'}")
    for action in f"open('{data}')", f"os.listdir('{tmp_path}')", f"os.readlink('{link}')", f"open('{__file__}')":
        assert is_refused(action), action


def test_it_has_only_the_toolkits_packages(tmp_path, monkeypatch):
    assert is_refused(f"open('{pytest.__file__}')")
    (hidden := tmp_path / "lib" / "site-packages").mkdir(parents=True)
    for file in hidden / "private.py", hidden.with_name("shown.py"), tmp_path / "outside":
        file.touch()
    hidden.with_name("link").symlink_to(tmp_path / "outside")
    monkeypatch.setattr(local, "_SHOWN", (*local._SHOWN, str(hidden.parent)))
    monkeypatch.setattr(local.site, "getsitepackages", lambda _: [str(hidden)])
    monkeypatch.setattr(jobs, "_pool", jobs.SandboxPool)
    opened = [
        not prints("refused", attempt(f"open('{hidden}/{name}')")) for name in ("../shown.py", "private.py", "../link")
    ]
    assert opened == [True, False, False]


@pytest.mark.parametrize(
    "action",
    [
        "open(path, 'a')",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "open(path + '2', 'w')",
        "os.truncate(path, 0)",
        "os.remove(path)",
        "os.rename(path, path + '2')",
        "os.link(path, path + '2')",
        "os.mkdir(path + '2')",
        "os.chmod(path, 0o777)",
        "os.chown(path, os.getuid(), -1)",
        "os.utime(path, (0, 0))",
        "os.setxattr(path, 'user.left', b'1')",
    ],
)
def test_it_changes_no_file(tmp_path, action):
    (path := tmp_path / "data").write_text("rows")
    before = path.stat()
    assert is_refused(action.replace("path", repr(str(path))))
    assert (path.stat().st_ctime_ns, list(tmp_path.iterdir())) == (before.st_ctime_ns, [path])


@pytest.mark.parametrize(
    "action",
    [
        "os.kill(pid, 9)",
        "os.pidfd_open(pid)",
        "open(f'/proc/{pid}/environ')",
        "open(f'/proc/{pid}/cmdline')",
        "open(f'/proc/{pid}/fd/0')",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "os.sched_setaffinity(pid, [0])",
        "import resource; resource.prlimit(pid, resource.RLIMIT_NOFILE, (1, 1))",
        "import fcntl; fcntl.fcntl(0, fcntl.F_SETOWN, pid)",
        "import ctypes; ctypes.CDLL(None).ptrace(0x4206, pid, 0, 0) and os.close(-1)",
    ],
)
def test_it_reaches_no_other_process(action):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert is_refused(f"pid = {other.pid}; {action}")
        assert other.poll() is None


def test_it_reaches_no_unix_socket(tmp_path):
    for address in str(tmp_path / "socket"), f"\0{tmp_path}":
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
            server.bind(address)
            assert is_refused(f"socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'.', {address!r})")
            assert is_refused(f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'.', {address!r})")


def test_it_has_no_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert is_refused(f"socket.create_connection({server.getsockname()}, 1)")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "action",
    [
        "os.fork() or os._exit(0)",
        "subprocess.run([sys.executable, '-c', ''])",
        "import ctypes; ctypes.CDLL(None).shmget(0, 1, 0) < 0 and os.close(-1)",
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1)); bytearray(2**30)",
        "os.memfd_create('more')",
        "bytearray(2**30)",
        "[os.write(2, bytes(2**20)) for _ in range(40)]",
    ],
)
def test_processes_memory_and_output_are_limited(action):
    assert prints("refused", attempt(action))


def test_the_memory_limit_is_the_option():
    assert prints("not refused", attempt("bytes(2**30)"), memory_mb=1100)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("hang", ["while True: pass", "time.sleep(999)"])
def test_a_program_that_hangs_is_counted_and_the_next_is_scored(hang, style):
    outcome = score(ADD.replace("return a + b", f"\n    {hang}"), STYLES[style], timeout_s=0.2)
    assert outcome == {"score": 0, "acc": 0, "verifier_timeout": 1, "verifier_error": 0}
    assert score(f"{ADD}# after {hang}", STYLES[style])["acc"] == 1


def test_testing_stops_after_ten_time_outs():
    tests = {"inputs": ["hang"] * 10 + ["1"], "outputs": ["1"] * 11}
    program = "n = input()\nwhile n == 'hang': pass\nprint(n)"
    assert score(program, tests, timeout_s=0.1, partial_credit=True)["score"] == 0


@pytest.mark.parametrize("name", [None, "f"])
def test_each_test_has_its_own_time(name):
    program = "def f(n):\n end = time.process_time() + 0.05\n while time.process_time() < end: pass\n return n\n"
    tests = {"fn_name": name, "inputs": ["1"] * 30, "outputs": ["1"] * 30}
    assert score(program + "print(f(1))", tests, timeout_s=0.1)["acc"] == 1


def test_a_tests_calls_share_ten_time_limits():
    tests = {"assertions": ["assert list(f())"], "functions": ["f"]}
    assert score("f = count", tests, timeout_s=0.02)["verifier_timeout"] == 1


def busy_sandbox(parent, is_waiting):
    """The server, the judge, the spawner and the runner."""
    while is_waiting():
        for child in psutil.Process(parent).children():
            with suppress(psutil.NoSuchProcess):
                if len(family := [child, *child.children(recursive=True)][child.name() == "bwrap" :]) == 4:
                    return family
    raise AssertionError("no program was seen to run")


def have_ended(processes):
    deadline = time.monotonic() + 30
    while processes and time.monotonic() < deadline:
        try:
            processes = processes[processes[0].status() == psutil.STATUS_ZOMBIE :]
        except psutil.NoSuchProcess:
            processes = processes[1:]
    return not processes


def test_a_sandbox_that_dies_is_no_score_of_0():
    with ThreadPoolExecutor(1) as thread:
        scoring = thread.submit(score, "time.sleep(98)", timeout_s=90)
        family = busy_sandbox(os.getpid(), lambda: not scoring.done())
        family[0].kill()
        with pytest.raises(UsageError, match="no report"):
            scoring.result()
    assert have_ended(family)
    assert score(f"{ADD}# after a death")["acc"] == 1


def test_a_sandbox_ends_with_the_process_that_started_it(sandbox):
    call = f"compute_score('', '```python\\ntime.sleep(98)\\n```', {json.dumps(STDIN)!r}, timeout_s=90)"
    command = [sys.executable, "-c", f"from verl_brorl.rewards import compute_score; {call}"]
    container = containers.refusing(containers.NO_NAMESPACES if sandbox == "landlock" else [])
    with subprocess.Popen(command, preexec_fn=container) as parent:
        family = busy_sandbox(parent.pid, lambda: parent.poll() is None)
        parent.kill()
    assert have_ended(family)


def test_a_time_out_is_not_remembered():
    assert score(ADD)["acc"] == 1  # so that the sandbox has started
    program, tests = "time.sleep(1); print(1)", {"inputs": [""], "outputs": ["1"]}
    with ThreadPoolExecutor(1) as thread:
        scoring = thread.submit(score, program, tests, timeout_s=1.5)
        runner = busy_sandbox(os.getpid(), lambda: not scoring.done())[-1]
        time.sleep(0.2)  # until it has confined itself
        runner.send_signal(signal.SIGSTOP)
        assert scoring.result()["verifier_timeout"] == 1
    assert score(program, tests, timeout_s=1.5)["acc"] == 1


@pytest.mark.slow
def test_a_starved_program_is_not_taken_for_one_that_sleeps(monkeypatch):
    """It gets about 2% of one core."""
    monkeypatch.setattr(jobs, "_pool", cached({})(jobs.SandboxPool))
    cores, hogs = os.sched_getaffinity(0), []
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert score(ADD)["acc"] == 1
        hogs += [subprocess.Popen(["yes"], stdout=subprocess.DEVNULL, start_new_session=True) for _ in range(40)]
        assert prints("True", "while time.process_time() < 0.08: pass", timeout_s=0.5)
    finally:
        os.sched_setaffinity(0, cores)
        for hog in hogs:
            hog.kill()
            hog.wait()


def test_without_a_sandbox_nothing_runs(without_sandbox, tmp_path):
    with pytest.raises(UsageError, match=r"(?s)needs Linux 5.13.*bwrap.*apt install bubblewrap.*sandbox_fusion\.url"):
        score(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


def test_a_puzzles_scorer_runs_in_it():
    reasoning_gym = pytest.importorskip("reasoning_gym")
    from verl_brorl.rewards.gym.reward import puzzle_gold

    entry = reasoning_gym.create_dataset("simple_integration", size=1, seed=1)[0]
    gold = puzzle_gold("simple_integration", {}, entry)
    assert [compute_score("", f"<answer>{each}</answer>", gold)["acc"] for each in (entry["answer"], "x")] == [1, 0]


# Each tries for 600 threads at once, which no machine minds, and counts those that it gets.
THREAD_STARTERS = {
    "threading": "import threading, time; threading.stack_size(2**15)\n"
    "start = lambda: threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
    "the C library": "import ctypes; c, small = ctypes.CDLL(None), ctypes.create_string_buffer(256)\n"
    "c.pthread_attr_init(small); c.pthread_attr_setstacksize(small, ctypes.c_size_t(2**17))\n"
    "never, thread = ctypes.create_string_buffer(64), ctypes.create_string_buffer(8); c.sem_init(never, 0, 0)\n"
    "start = lambda: c.pthread_create(thread, small, c.sem_wait, never)",
}
COUNT_THREADS = """
started = 0
for _ in range(600):
    try: started += not start()
    except RuntimeError: pass
"""


@pytest.mark.parametrize("starter", THREAD_STARTERS)
def test_threads_are_limited_so_that_other_programs_can_start(starter):
    count, holds = THREAD_STARTERS[starter] + COUNT_THREADS, "100 < started <= 128"
    # Each runner has the whole number, whatever the last one left running.
    assert score(f"{count}print({holds})", {"inputs": [""] * 2, "outputs": ["True"] * 2})["acc"] == 1
    assert score("f = int", {"assertions": [f"f()\n{count}assert {holds}"], "functions": ["f"]})["acc"] == 1


def test_threads_that_have_ended_do_not_count():
    assert prints("True", "for _ in range(400): thread = threading.Thread(); thread.start(); thread.join()")


def test_small_stacks_bring_no_more_threads_where_the_kernel_cannot_count_them(monkeypatch):
    old_kernel = "import os, types; os.uname = lambda: types.SimpleNamespace(release='5.4.0')"
    monkeypatch.setattr(code, "_TOOLKIT", code._TOOLKIT._replace(warm_up=old_kernel))
    assert prints("100 < started <= 128", THREAD_STARTERS["threading"] + COUNT_THREADS)
    assert prints("started == 600", THREAD_STARTERS["the C library"] + COUNT_THREADS)
