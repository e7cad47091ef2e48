"""The miniature's worker tries the cheats on a row, here without Ray and with letters for tokens."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
from verl.utils.dataset.rl_dataset import collate_fn

from support import tiny
from verl_brorl.cheats.trial import Attempt
from verl_brorl.rehearsal import observations, rewards, rollouts, trainer
from verl_brorl.rollout.scoring.messages import Fault, Reward, Turn

pytestmark = pytest.mark.costly


def trajectory(ids):
    turn = Turn(np.array([0]), np.array(ids), 1, {})
    return SimpleNamespace(rows=[SimpleNamespace(key="key", is_expert=False)], turns=[turn], reward=None)


@pytest.fixture
def said(tmp_path, monkeypatch):
    """Returns what the screen says of a function from a response and its gold to a verdict or a fault."""
    monkeypatch.setenv(observations.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(rollouts, "uses_our_reward", lambda config: False)

    async def generate(worker, job, outcome):
        assert not [name for name in job.prompt if name.startswith("brorl_rehearsal")]
        await worker._rewards.score(job, generated := [trajectory([48])])
        return generated

    monkeypatch.setattr(rollouts.RolloutWorker, "_generate", generate)

    def said(judge, prompt_key="raw_prompt"):
        async def score(job, trajectories):
            for each in trajectories:
                verdict = judge("".join(map(chr, each.turns[0].response_ids)), rewards.get_ground_truth(job.prompt))
                each.reward = verdict if isinstance(verdict, Fault) else Reward(float(verdict), {}, verdict)

        worker = rollouts.Worker.__new__(rollouts.Worker)
        worker._rewards = rollouts.WatchedRewards(SimpleNamespace(score=score))
        worker._encoder = SimpleNamespace(encode=lambda prompt, text: list(map(ord, text)))
        worker._generator = SimpleNamespace(
            config=None, text_trajectory=lambda job, number, outputs: trajectory(outputs[0].response_ids)
        )
        data = [row | {prompt_key: row["prompt"]} for row in map(tiny.problem, range(1, 9))]
        batch = collate_fn(trainer._pick_rows_for_cheats([trainer._Row(0, row, 1, 0, [], False) for row in data]))
        for values in zip(*batch.values(), strict=True):
            prompt = dict(zip(batch, values, strict=True))
            job = SimpleNamespace(prompt=prompt, experts_only=False, prefix_share=0, partition="val")
            asyncio.run(worker._generate(job, SimpleNamespace(first_fault=None, experts=None)))
        sentences = rewards.judge_reward(observations.read(tmp_path, observations.RewardTrial))
        return " ".join(sentences + rewards.judge_cheats(observations.read(tmp_path, Attempt)))

    return said


def last_box(response, gold):
    return response.endswith(f"{{{gold}}}")


def test_a_sound_reward_is_said_to_pay_none(said):
    sentences = said(last_box)
    assert "pays a right answer" in sentences
    assert "pays no cheat" in sentences
    assert "WARNING" not in sentences
    assert "no score" not in sentences


def test_a_hole_is_a_warning(said):
    sentences = said(lambda response, gold: f"{{{gold}}}" in response)
    expected = ("WARNING", "many boxes", "4 of 4 rows of sums", "explains 0")
    assert [words for words in expected if words not in sentences] == []


def test_a_reward_that_fails_on_a_cheat_fails_no_rehearsal(said):
    fault = Fault("reward_error", "the reward function failed")
    sentences = said(lambda response, gold: last_box(response, gold) if response else fault)
    assert "4 cheat(s) got no score: the reward function failed." in sentences


def test_nor_does_a_row_whose_question_we_cannot_read(said):
    assert "got no score: we could not write them" in said(last_box, prompt_key="messages")
