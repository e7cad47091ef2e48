"""What `evaluate` asks of the real vLLM as it starts. A CPU stands in for an H100, and no engine runs."""

import multiprocessing
import os
from unittest.mock import Mock

import pytest
from vllm.platforms import current_platform
from vllm.utils import system_utils
from vllm.v1.engine.async_llm import AsyncLLM

from support import tiny
from verl_brorl.cli import main
from verl_brorl.evaluation.evaluate import Drawing


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns vLLM's config, the way in which it would start its engine, and the requests that it would have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"VLLM_NO_USAGE_STATS": "1", "PATH": os.environ["PATH"]})
    # The CPU platform has small batches, and always spawns.
    monkeypatch.setattr(current_platform, "is_cpu", lambda: False, raising=False)
    monkeypatch.setattr(current_platform, "get_device_total_memory", lambda: 80 * 2**30, raising=False)
    monkeypatch.setattr(current_platform, "get_device_name", lambda: "H100", raising=False)
    monkeypatch.setattr(current_platform, "check_and_update_config", Mock(), raising=False)
    seen = {}

    def engine(self, vllm_config, **_):
        self.model_config = vllm_config.model_config
        seen.update(config=vllm_config, processes=system_utils.get_mp_context())

    async def run(self, make_sampler, concurrency):
        seen.update(sampler=make_sampler(), requests=concurrency)

    monkeypatch.setattr(AsyncLLM, "__init__", engine)
    monkeypatch.setattr(AsyncLLM, "shutdown", Mock())
    monkeypatch.setattr(Drawing, "run", run)
    tiny.save_model(tmp_path / "model", hidden_size=64)
    tiny.save_rows("data.parquet", [tiny.problem(0)])

    def start(*flags):
        main(["evaluate", "model", "data.parquet", "--out", "eval", "--engine", "vllm", *flags])
        return seen

    return start


def test_the_engine_is_no_fork_of_a_process_that_has_touched_cuda(start):
    assert start()["processes"] is multiprocessing.get_context("spawn")


def test_the_batch_is_vllms_own_for_the_gpu_and_requests_wait_to_fill_it(start):
    seen = start()
    assert seen["config"].scheduler_config.max_num_seqs == 1024
    assert seen["requests"] >= 2 * 1024


def test_a_users_batch_stays(start):
    assert start("--engine-kwargs", '{"max_num_seqs": 7}')["config"].scheduler_config.max_num_seqs == 7
