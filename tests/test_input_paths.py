import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from support import tiny
from verl_brorl.config.preflight import Preflight

pytestmark = pytest.mark.costly

MODEL = "actor_rollout_ref.model.path"


class Hub(BaseHTTPRequestHandler):
    """Answers as the Hub does to a client with no token."""

    def do_HEAD(self):
        status, code = {"Qwen/Qwen2.5-Math-7B": (200, ""), "org/gated": (401, "GatedRepo"), "org/busy": (503, "")}.get(
            self.path[1:].partition("/resolve/")[0], (401, "RepoNotFound")
        )
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()


@pytest.fixture(scope="module")
def hub():
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def launch(recipe_with, tmp_path, monkeypatch, hub):
    for name, value in {"ENDPOINT": hub, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub + "/{repo_id}/resolve/{revision}/{filename}")
    for name in ("RAY_ADDRESS", "VERL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    for name in ("b[1].parquet", "a.csv", "model/config.json"):
        (tmp_path / name).touch()
    tiny.save_rows(
        tmp_path / "a.parquet", [tiny.problem(0, extra_info=None), tiny.problem(1, extra_info={"answer": "2"})]
    )
    (tmp_path / "a.jsonl").write_text('{"prompt": []}\n\n{"prompt": [], "solution": "2"}\n')
    sound = (f"{MODEL}=./model", "data.train_files=a.parquet", "data.val_files=a.parquet")
    return lambda flags: Preflight().on_job_start(recipe_with("brorl", *sound, *flags.split()))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("data.train_files=x.parquet", "data.train_files names x.parquet"),
        ("data.val_files=[a.parquet,x.parquet]", "data.val_files names x.parquet"),
        ("data.train_files=x*.parquet", "data.train_files names x"),
        ("data.train_files=a.csv", "Convert it with `verl-brorl prepare`"),
        ("data.val_files=null", "data.val_files"),
        (f"{MODEL}=./modle", "Did you mean ./model?"),
        (f"{MODEL}=modle", "Did you mean model?"),
        (f"{MODEL}=Qwen/Qwen2.5-Maths-7B trainer.nnodes=8", "no model on the Hub"),
        (f"{MODEL}=Qwen2.5-Math-7B", "hf auth login"),
        (f"{MODEL}=org/gated", "is gated"),
        (f"{MODEL}=.", "has no config.json"),
        ("algorithm.adv_estimator=gae", "critic.model.path=~/models/deepseek-llm-7b-chat"),
        ("brorl.expert.key=targets trainer.nnodes=8", "Did you mean target?"),
        ("brorl.expert.key=answer", "Did you mean extra_info.answer?"),
        ("brorl.expert.key=Solution data.train_files=a.jsonl", "Did you mean solution?"),
        (f"{MODEL}=~/modle", "does not exist"),
        (f"{MODEL}=./model/ trainer.nnodes=8", "slash"),
        ("data.train_files=x.parquet +ray_kwargs.ray_init.address=local", "x.parquet"),
    ],
)
def test_a_wrong_path_ends_the_launch(launch, flags, message):
    with pytest.raises(SystemExit, match=re.escape(message)):
        launch(flags)


@pytest.mark.parametrize(
    "flags",
    [
        f"{MODEL}=Qwen/Qwen2.5-Math-7B",
        f"{MODEL}=org/busy",
        f"{MODEL}=org/private +ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN=x",
        "brorl.expert.key=extra_info.answer",
        "brorl.expert.key=solution data.train_files=[a.parquet,a.jsonl]",
        "brorl.expert.key=made_by_my_class data.custom_cls.path=mine.py",
        f"{MODEL}=~/model data.val_files=~/a.parquet",
        f"{MODEL}=hdfs://models/qwen data.train_files=hdfs://data/x.parquet",
        "data.train_files=a*.parquet data.val_files=b[1].parquet",
        "data.train_files=a.jsonl",
        "data.train_files=org/name data.custom_cls.path=mine.py",
        "data.train_files=x.parquet trainer.nnodes=2",
        "data.train_files=x.parquet +ray_kwargs.ray_init.address=auto",
        "data.train_files=x.parquet +ray_kwargs.ray_init.runtime_env.working_dir=job",
    ],
)
def test_a_path_that_may_work_is_left_to_verl(launch, flags):
    assert launch(flags) is None
