"""What the commands read from a real stock run's dumps, against the plugin's record of the same seeded rollouts."""

import json

import pandas as pd
import pytest

from support import tiny
from support.oracle import PLAIN_SGD
from verl_brorl.cli import main
from verl_brorl.files.transcripts import read_examples
from verl_brorl.run_log import read_history

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

STEPS = 6
FLAGS = (
    *PLAIN_SGD,
    "algorithm.adv_estimator=grpo",
    "actor_rollout_ref.actor.optim.lr=0.1",
    "actor_rollout_ref.actor.ppo_mini_batch_size=8",
    "actor_rollout_ref.rollout.agent.default_agent_loop=two_turns",
    "actor_rollout_ref.rollout.n=3",
    "actor_rollout_ref.rollout.val_kwargs.n=4",
    "actor_rollout_ref.rollout.val_kwargs.temperature=1",
    "data.train_batch_size=8",
    "trainer.val_before_train=true",
    "trainer.test_freq=3",
    f"trainer.total_training_steps={STEPS}",
)


@pytest.fixture(scope="module")
def folder(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    data = tiny.save_rows(folder / "train.parquet", [tiny.problem(number) for number in range(24)])
    flags = (*FLAGS, f"data.train_files={data}")
    launch(folder / "stock", None, *flags, f"trainer.validation_data_dir={folder}/stock/val")
    launch(folder / "ours", "plugin", *flags, "trainer.rollout_data_dir=null")
    return folder


def test_dumps_give_the_statuses_the_pass_rates_and_the_scores_of_our_record(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert main(["report", "stock", "ours", "--prompts", "prompts.csv", "--json", "table.json"]) == 0
    prompts = pd.read_csv("prompts.csv").query("partition == 'train'")
    prompts["text"] = prompts["text"].str.removesuffix("?")  # the chat template's
    stock, ours = (
        prompts[prompts["run"] == run].set_index("text")[["status", "history"]].to_dict("index")
        for run in ("stock", "ours")
    )
    dead = sorted(text for text, problem in ours.items() if problem["status"] == "never solved")
    assert stock == ours
    assert 0 < len(dead) < len(ours) == 24

    picking = ["--pass-rates", "stock/train", "--max-pass-rate", "0", "--no-verify"]
    assert main(["prepare", "train.parquet", *picking, "--out", "dead.parquet"]) == 0
    assert sorted(chat[0]["content"] for chat in pd.read_parquet("dead.parquet")["prompt"]) == dead

    compared = [row["comparison"] for row in json.loads((folder / "table.json").read_text()) if "comparison" in row]
    assert [(each["cost"], each["problems"], each["difference"]) for each in compared[1::2]] == [("rollouts", 8, 0)] * 2


def test_a_run_without_dumps_keeps_its_rewards_and_some_transcripts(folder):
    rows = [json.loads(line) for line in (folder / f"stock/train/{STEPS}.jsonl").read_text().splitlines()]
    step, mean = read_history(folder / "ours").steps[STEPS], sum(row["score"] for row in rows) / len(rows)
    assert step.reward == pytest.approx(mean)
    assert step.reward_parts == pytest.approx({"score": mean, "acc": mean})
    examples = read_examples(folder / "ours")
    assert [each.is_right for each in examples] == [True, True, False, False]
    assert {each[1:] for each in examples} <= {(row["score"], row["input"], row["output"]) for row in rows}
