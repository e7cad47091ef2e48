"""Runs a command whose Ray is private to it: on loopback, with no metadata query, and with no process left behind."""

import os
import signal
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

MAIN_PPO = (sys.executable, "-m", "verl.trainer.main_ppo")


def _private_environment(home: Path) -> dict[str, str]:
    """Returns the environment variables that keep Ray on loopback and inside `home`, and prepares that folder."""
    # Even with usage statistics off, Ray asks cloud metadata services where it runs unless HOME has this file.
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    cache = Path(os.getenv("XDG_CACHE_HOME", Path.home() / ".cache"))
    return {
        "HOME": str(home),
        "HF_HOME": os.getenv("HF_HOME", str(cache / "huggingface")),
        "HF_DATASETS_CACHE": str(home / "datasets"),
        "PYTHONUSERBASE": site.getuserbase(),
        "TMPDIR": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: bind to loopback
        "GLOO_SOCKET_IFNAME": "lo",
        "VERL_PLATFORM": "cpu",
        "PYTHONUNBUFFERED": "1",
    }


def session_processes(leader: int) -> list[psutil.Process]:
    """Returns the live processes in the session of `leader`, orphans included."""
    members = []
    for process in psutil.process_iter():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def kill_session(leader: int) -> None:
    """Kills the processes in the session of `leader` until none is left."""
    while members := session_processes(leader):
        for process in members:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def private_ray(
    command: Sequence[str], log: Path, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    """Starts `command` on the CPU platform, in `cwd` or the folder of `log`. The block ends all that it started."""
    # In /tmp, because Ray's socket paths must stay under 108 bytes.
    with tempfile.TemporaryDirectory(prefix="brorl-", dir="/tmp") as home, log.open("wb") as output:
        # Ray refuses more GPUs than this variable lists.
        inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        environment = {**inherited, **_private_environment(Path(home)), **(env or {})}
        handlers = {number: signal.signal(number, _exit_on_signal) for number in (signal.SIGTERM, signal.SIGHUP)}
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=cwd or log.parent,
            env=environment,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            handlers[signal.SIGINT] = signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C
            kill_session(process.pid)
            process.wait()
            for number, handler in handlers.items():
                signal.signal(number, handler)


@contextmanager
def forked_python(
    folder: Path, preloaded: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> Iterator[list[str]]:
    """Starts a fork server, and yields a command that stands in for `python` with verl imported already.

    `preloaded` names further modules to import.
    """
    socket, log, script = folder / "socket", folder / "fork_server.log", str(Path(__file__).with_name("fork_server.py"))
    # Libraries read these as they load.
    env = {"OMP_NUM_THREADS": "1", "TQ_NUM_THREADS": "1", **(env or {})}
    with private_ray([sys.executable, "-P", script, "serve", str(socket), *preloaded], log, env) as server:
        while not socket.exists():
            if server.poll() is not None:
                raise RuntimeError(f"verl could not be imported:\n{log.read_text(errors='replace')[-2000:]}")
            time.sleep(0.05)
        yield [sys.executable, "-S", script, str(socket)]


def _exit_on_signal(number: int, frame: object) -> None:
    sys.exit(128 + number)
