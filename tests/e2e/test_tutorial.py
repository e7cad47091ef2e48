"""The tutorial's commands, as the page gives them. They download SmolLM2."""

import os
import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from support.manual import ROOT
from verl_brorl.local_ray import private_ray
from verl_brorl.record.table import problem_ids
from verl_brorl.run_log import read_history

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
TIME_LIMIT_S = 1800


def test_the_tutorial_works_to_its_end(tmp_path):
    install, *commands = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text())
    assert "pip install" in install
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = "".join(["unset VERL_PLATFORM\n", *commands])  # private_ray sets it, but a reader's shell does not
    env = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    with private_ray(["bash", "-euc", script], tmp_path / "log", env) as shell:
        shell.wait(TIME_LIMIT_S)
    log, folder = (tmp_path / "log").read_text(), tmp_path / "runs/tutorial"
    assert shell.returncode == 0, log[-6000:]
    assert re.findall(r"rollouts: +N = (\d+)", log) == ["4", "8"]
    assert list(read_history(folder / "run").steps) == [1, 2, 3, 4, 5, 6]
    prompts = pd.read_csv(folder / "prompts.csv").query("partition == 'train' and status == 'never solved'")
    unsolved = pd.read_parquet(folder / "unsolved.parquet")
    assert sorted(prompts["text"]) == sorted(chat[-1]["content"] for chat in unsolved["prompt"])
    assert all(text in log for text in prompts["text"])
    assert set(problem_ids(read_history(folder / "run").steps[6].visits)) <= set(prompts["id"])
    before, after = (
        sum(count.correct for counts in read_history(folder / name).validations.values() for count in counts)
        for name in ("before", "after")
    )
    assert after > before
    assert all("<html" in (folder / page).read_text() for page in ("training.html", "comparison.html"))
