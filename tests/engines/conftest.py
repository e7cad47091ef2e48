import os
import sys
import tempfile
from pathlib import Path

import pytest

from support import tiny
from support.engines import ENVIRONMENT
from support.launcher import Launcher
from verl_brorl.local_ray import forked_python

# For the tests that run an engine in this process. verl and vLLM choose their platforms as they load.
os.environ |= ENVIRONMENT | {"VERL_PLATFORM": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
sys.path.append(str(Path(__file__).parent / "stand_ins"))


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    # vLLM's smallest attention head has 32 dimensions, and two pipeline stages of two virtual ones need 4 layers.
    return tiny.save_inputs(tmp_path_factory.mktemp("inputs"), hidden_size=64, layers=4)


@pytest.fixture(scope="session")
def launch(inputs):
    preloaded = ["verl.workers.rollout.vllm_rollout.vllm_async_server"]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, forked_python(Path(folder), preloaded, ENVIRONMENT) as fork:
        yield Launcher(fork, inputs, ENVIRONMENT)
