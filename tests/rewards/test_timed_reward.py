"""The processes in which the commands run a user's scorer."""

import os
import subprocess
import sys

import pytest

from support.manual import ROOT

# As a build of torch for CUDA, which notes each process that starts the driver. A fork of one can use no GPU.
AS_WITH_CUDA = """
import os, torch._dynamo
started_in = set()
torch.cuda._is_compiled = lambda: True
torch.cuda._device_count_nvml = lambda: 0
torch._C._cuda_getDeviceCount = lambda: started_in.add(os.getpid()) or 0
"""
SCORER = """
import os, sitecustomize
def score(**_): return float(sitecustomize.started_in <= {os.getpid()})
"""
SCRIPT = """
import asyncio
from verl_brorl.evaluation.scoring import TimedReward
reward = TimedReward({"scorers": {"*": "scorer.py:score"}})
print(asyncio.run(reward.score("any", "", "", None))["score"])
reward.close()
"""


@pytest.mark.slow
def test_a_scorer_is_no_fork_of_a_process_that_has_touched_cuda(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_WITH_CUDA)
    (tmp_path / "scorer.py").write_text(SCORER)
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "PYTORCH_NVML_BASED_CUDA_CHECK": "0"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["1.0"], done.stderr
