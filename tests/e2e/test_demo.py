"""The demo, up to the start of its Ray. `make demo` runs the rest."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.launcher import wait_until
from verl_brorl.local_ray import session_processes

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


def test_ray_stays_on_loopback_and_ctrl_c_leaves_no_process(inputs, tmp_path):
    command = [Path(sys.executable).with_name("verl-brorl"), "demo", "--model", inputs / "model", "--out", tmp_path]
    log = tmp_path / "verl.log"

    def default_interrupt():  # a shell starts its background jobs with Ctrl-C ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=default_interrupt) as demo:
        try:
            wait_until(lambda: log.exists() and "Started a local Ray instance" in log.read_text(), demo, log)
            (leader,) = psutil.Process(demo.pid).children()
            processes = session_processes(leader.pid)
            # Not among all processes: a worker that the raylet has just forked still bears its name.
            (raylet,) = (process for process in leader.children() if process.name() == "raylet")
            assert "--node_ip_address=127.0.0.1" in raylet.cmdline()
        finally:
            demo.send_signal(signal.SIGINT)
        printed = demo.stdout.read()
    assert "+recipe=[adaptive,cpu]" in printed
    assert "brorl.expert.key=target" in printed
    assert demo.returncode == 130
    assert len(processes) > 3
    assert session_processes(leader.pid) == []
