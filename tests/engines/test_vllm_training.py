"""The recipes through main_ppo, with the real vLLM and with FSDP1, verl's default."""

import pytest

from support.engines import NO_CPU_PREFLIGHT, VLLM
from support.oracle import PLAIN_SGD, Method

pytestmark = pytest.mark.e2e


def test_first(launch, tmp_path):
    run = launch(tmp_path, "rl_plus", NO_CPU_PREFLIGHT, *VLLM, *PLAIN_SGD)
    assert Method().error(run, 2, mini_batches=2) < 1e-4
