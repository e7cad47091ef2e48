"""Greedy `evaluate` through the real vLLM, offline and as a server, against the trainer's validation on vLLM."""

import json
import shutil
import socket
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file, save_file

from support import tiny
from support.engines import ENVIRONMENT, NO_CPU_PREFLIGHT, VLLM
from support.evaluation import AS_IN_TRAINING, assert_same_as_validation, greedy_validation
from support.launcher import wait_until
from verl_brorl.cli import main
from verl_brorl.local_ray import private_ray

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
SCRIPT = "import sys; from verl_brorl.cli import main; sys.exit(main())"
CONTEXT = 32
SMALL = {"enforce_eager": True, "max_num_batched_tokens": 512, "max_num_seqs": 64}


@pytest.fixture(scope="module")
def run(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("validated")
    return launch(folder / "run", "plugin", NO_CPU_PREFLIGHT, *VLLM, *greedy_validation(folder), *ONLY_VALIDATION)


ONLY_VALIDATION = (
    "trainer.val_only=true",
    "algorithm.adv_estimator=grpo",
    "actor_rollout_ref.actor.ppo_mini_batch_size=4",
)


def evaluate(run, out, *flags):
    """Returns each prompt's tokens and log-probabilities."""
    arguments = [
        "evaluate",
        str(run.model),
        f"{run.folder.parent}/val.parquet",
        "--out",
        str(out),
        "--temperature",
        "0",
    ]
    subprocess.run([sys.executable, "-c", SCRIPT, *arguments, "--log-probs", *AS_IN_TRAINING, *flags], check=True)
    assert_same_as_validation(out, run)
    rows = pq.read_table(out / "responses.parquet").sort_by("row").to_pylist()
    return [(row["token_ids"], row["finish_reason"], row["log_probs"]) for row in rows]


@pytest.fixture(scope="module")
def on_the_cpu(run, tmp_path_factory):
    samples = evaluate(run, tmp_path_factory.mktemp("cpu"), "--engine", "cpu")
    return [(*exact, pytest.approx(log_probs, abs=1e-4)) for *exact, log_probs in samples]


def test_offline(run, on_the_cpu, tmp_path):
    assert (
        evaluate(run, tmp_path, "--engine", "vllm", "--dtype", "float32", "--engine-kwargs", json.dumps(SMALL))
        == on_the_cpu
    )


def test_as_a_server(run, on_the_cpu, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", str(run.model), "--enforce-eager"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--max-model-len", str(CONTEXT)]
    # As a model's own defaults would. They change greedy decoding, unless the request overrides them.
    command += ["--override-generation-config", '{"repetition_penalty": 2.0}']
    log, url = tmp_path / "log", f"http://127.0.0.1:{port}/v1"
    (tmp_path / "template.jinja").write_text(tiny.TEMPLATE)
    with private_ray(command, log, ENVIRONMENT) as server:  # for its care of the processes; vLLM starts no Ray
        wait_until(lambda: "Application startup complete" in log.read_text(), server, log)
        assert server.poll() is None, log.read_text()[-3000:]
        assert evaluate(run, tmp_path / "chat", "--server", url) == on_the_cpu
        assert (
            evaluate(run, tmp_path / "ids", "--server", url, "--chat-template", f"{tmp_path}/template.jinja")
            == on_the_cpu
        )
        assert json.loads((tmp_path / "chat/settings.json").read_text())["server"]["weights"]
        for name, flags in {"long_chat": [], "long_ids": ["--chat-template", f"{tmp_path}/template.jinja"]}.items():
            # Far more tokens than the server's context holds. Greedy, the random model does not stop.
            command = ["evaluate", str(run.model), f"{run.folder.parent}/val.parquet", "--limit", "4", "--server", url]
            assert main([*command, "--temperature", "0", "--out", str(tmp_path / name), *flags]) == 0
            longest = max(pq.read_table(tmp_path / name / "responses.parquet")["tokens"].to_pylist())
            assert longest == CONTEXT - len("0+1?")


def test_vllm_refuses_a_model_that_lacks_weights(run, tmp_path):
    weights = load_file(file := shutil.copytree(run.model, tmp_path / "torn") / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "mlp.down" not in name}, file)
    arguments = ["evaluate", str(file.parent), f"{run.folder.parent}/val.parquet", "--out", str(tmp_path / "out")]
    arguments += ["--engine", "vllm", "--dtype", "float32", "--engine-kwargs", json.dumps(SMALL)]
    done = subprocess.run([sys.executable, "-c", SCRIPT, *arguments], capture_output=True, text=True)
    assert (done.returncode, "would be random" in done.stderr) == (2, True), done.stderr[-3000:]
