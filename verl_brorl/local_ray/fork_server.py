"""Starts Python processes by forking one that has imported torch, transformers, Ray and verl already.

A launch of main_ppo starts ten processes that would each spend some 15 s on those imports. Rehearsals and the tests
use this. The demo does without, and so shows that each new process finds the plugin by itself.

    python -P fork_server.py serve SOCKET [MODULE...]
    python -S fork_server.py SOCKET (SCRIPT | -m MODULE) [ARG...]
"""

import json
import os
import select
import signal
import socket
import sys

PRELOADED = """
    verl.trainer.ppo.v1 verl.workers.engine torch.distributed.checkpoint.state_dict
    transformers.models.llama.modeling_llama
""".split()  # noqa: SIM905


def serve(path: str, *modules: str) -> None:
    """Imports the modules, listens on the Unix socket `path`, and forks a process to run each client's command."""
    import gc
    import importlib

    for name in (*PRELOADED, *modules):
        importlib.import_module(name)
    gc.freeze()
    # Ray starts each worker through a script that imports Ray once more. Have that forked too.
    with open(path + ".python", "w") as python:
        fork = f'exec "{sys.executable}" -S "{__file__}" "{path}" "$@"'
        python.write(f'#!/bin/sh\ncase "$1" in *setup_worker.py) {fork};; esac\nexec "{sys.executable}" "$@"\n')
    os.chmod(python.name, 0o755)
    sys.executable = python.name
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path + ".new")
        listener.listen(64)
        os.rename(path + ".new", path)
        while True:
            client, _ = listener.accept()
            if os.fork() == 0:
                break
            client.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    request = json.loads(client.makefile().readline())
    if child := os.fork():
        supervise(child, client)
    client.close()
    run_request(request, streams)


def supervise(child: int, client: socket.socket) -> None:
    """Waits for the child and sends its exit status to the client, or kills it if the client goes first."""
    select.select([client.fileno(), os.pidfd_open(child)], [], [])
    os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        client.send(bytes([status % 256]))
    finally:
        os._exit(0)


def run_request(request: dict, streams: list[int]) -> None:
    """Runs the client's script or module in this process, with the client's streams, folder and environment."""
    import runpy
    import tempfile

    os.setpgid(0, 0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    tempfile.tempdir = None
    sys.path[:0] = [path for path in os.getenv("PYTHONPATH", "").split(os.pathsep) if path]
    if request["argv"][0] == "-m":
        sys.argv = request["argv"][1:]
        sys.path.insert(0, request["cwd"])
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = request["argv"]
        runpy.run_path(sys.argv[0], run_name="__main__")


def run_client(path: str, argv: list[str]) -> int:
    """Has the fork server run `argv` with this process's streams and environment, and returns its exit status."""
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps({"argv": argv, "env": dict(os.environ), "cwd": os.getcwd()}).encode() + b"\n")
        return (server.recv(1) or b"\1")[0]


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(*sys.argv[2:])
    else:
        sys.exit(run_client(sys.argv[1], sys.argv[2:]))
