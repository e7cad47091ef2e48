"""Whatever a reward function returns costs at most its row, in training and in validation."""

import json
import math
import pickle
import threading
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from verl_brorl.config.derived import load_settings
from verl_brorl.errors import UsageError
from verl_brorl.rollout import group_metrics
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.samplers import BaseSampler
from verl_brorl.rollout.scoring.messages import Turn, checked_reward
from verl_brorl.rollout.trajectories import RowFinalizer, Trajectory
from verl_brorl.rows import TRAIN, VALIDATION, Group, Row
from verl_brorl.run_log import Gaps
from verl_brorl.text.chat_tokens import rollout_context
from verl_brorl.text.identity import fingerprint
from verl_brorl.training.driver.validation import Validation
from verl_brorl.training.store import Transcript
from verl_brorl.training.trainer import SyncTrainer


class Unprintable:
    def __repr__(self):
        raise RuntimeError


CYCLE = []
CYCLE += [CYCLE] * 10
NOT_FINITE = [math.nan, math.inf, -math.inf, 1e308, 10**400, -(10**5000), np.float32("inf"), torch.tensor(math.nan)]
NOT_NUMBERS = ["yes", "\ud800", b"1", [1, 2], [[1], 2], {(1, 2): 10**5000}, {1}, 1j, np.ones(3), torch.ones(2, 2)]
NOT_NUMBERS += [threading.Lock(), (n for n in ()), Unprintable(), CYCLE]
ONES = [True, 1, np.bool_(True), np.int8(1), np.longdouble(1), np.ones(1), torch.ones((), requires_grad=True)]
ONES += [Decimal(1)]


@pytest.fixture
def finalizer(recipe_with):
    def finalizer(metric="acc"):
        config = recipe_with("brorl", f"algorithm.filter_groups.metric={metric}")
        return RowFinalizer(config, load_settings(config))

    return finalizer


def settled(finalizer, results, partition=TRAIN, uid="uid"):
    """The group whose rollouts have these scores and extras."""
    trajectories = [
        Trajectory(
            [Row(uid, number, 0, 1, 1, 1, 1, 1, 0, 0)],
            [{"rollout_log_probs": torch.zeros(1)}],
            [Turn(np.ones(1), np.ones(1), 1, {})],
            pickle.loads(pickle.dumps(checked_reward(*result))),
        )
        for number, result in enumerate(results)
    ]
    group = Group(uid, partition, len(results), "sums", fingerprint(uid), size=len(results))
    finalizer.finalize(Job(uid, partition, 1, 1, {}, range(len(results))), trajectories, group.outcome)
    return group


@pytest.mark.parametrize("name", ["score", "acc", "grade"])
def test_a_score_accuracy_or_filter_value_that_is_no_finite_number_costs_its_row(finalizer, name):
    values = ONES + NOT_FINITE + NOT_NUMBERS
    results = [(value if name == "score" else 1, {"grade": 1, name: value}) for value in values]
    outcome = settled(finalizer("grade"), results).outcome
    outcome.lost.subtract(reward_not_finite=len(NOT_FINITE), reward_error=len(NOT_NUMBERS))
    assert not any(outcome.lost.values())
    assert [(row.score, row.correct, row.filter_value) for row in outcome.rows] == [(1, True, 1)] * len(ONES)


def test_none_is_no_score_and_an_absent_accuracy(finalizer):
    outcome = settled(finalizer("reward"), [(None, {}), (1, {"acc": None}), (1, ["acc"])]).outcome
    assert ([row.correct for row in outcome.rows], outcome.lost) == ([True], {"reward_error": 2})


def test_results_without_the_filters_key_cost_their_rows_even_if_they_come_first(finalizer):
    finalizer = finalizer("grade")
    assert settled(finalizer, [(1, {})] * 64).outcome.lost == {"reward_error": 64}
    assert len(settled(finalizer, [(1, {"grade": "0.5"}), (1, {})]).outcome.rows) == 1
    for number in range(40):
        assert settled(finalizer, [(1, {})], uid=str(number)).outcome.lost == {"reward_error": 1}


def test_a_filter_key_that_no_result_has_stops_the_run(finalizer):
    finalizer, message = finalizer("grade"), r"filter_groups\.metric=grade.*\['acc'\]"
    groups = [settled(finalizer, [(1, {"acc": 1})], uid=str(number)) for number in range(15)]
    with pytest.raises(UsageError, match=message):
        group_metrics.check_lost_rows(groups[:2], planned=4, max_lost_share=0.25)
    with pytest.raises(UsageError, match=message):
        settled(finalizer, [(1, {"acc": 1})])


def test_training_averages_the_finite_extras_and_warns_of_the_rest(finalizer, caplog):
    results = [(1, {"acc": 1, "odd": value, "text": "a"}) for value in [*NOT_FINITE, *NOT_NUMBERS, None, *ONES]]
    group = settled(finalizer(), [*results, (0, {"acc": 0, 7: 2**70, "never": math.inf})])
    metrics = group_metrics.report([group], n=group.size, with_experts=False, scored=True).metrics
    means = {name.removeprefix("brorl/reward/"): value for name, value in metrics.items() if "/reward/" in name}
    assert means == {"acc": pytest.approx(1 - 1 / group.size), "odd": 1, "7": 2**70}
    assert metrics["brorl/lost/share"] == 0
    assert "odd is not always a finite number" in caplog.text
    assert "text is" not in caplog.text


def validate(config, groups, log=None):
    """Runs validation, with verl's metrics and dump, on groups that are scored already."""
    trainer = object.__new__(SyncTrainer)
    trainer.config, trainer.global_steps, trainer.val_dataloader = config, 0, [{"raw_prompt": []}]
    sampler = SimpleNamespace(validation_groups=lambda: groups, validated={g.uid: g for g in groups})
    trainer.validation = Validation(config, sampler, None, None, log or Mock(), Mock())
    trainer.validation._pop_transcripts = lambda rows: {
        row.key: Transcript("prompt", "response", "gold") for row in rows
    }
    trainer._init_dump_executor()
    metrics = trainer._validate()
    trainer._shutdown_dump_executor()
    return metrics


def test_validation_logs_its_gaps_and_its_sampling(finalizer, recipe_with):
    results = [(1, {}), (0, {"verifier_timeout": 1.0}), *[(0, {"verifier_timeout": 0.0, "verifier_error": 1.0})] * 2]
    scored, lost = (
        settled(finalizer(), results, VALIDATION),
        settled(finalizer(), [(math.nan, {})], VALIDATION, "other"),
    )
    scored.size, lost.source, log = 7, "lost", Mock()
    flags = "actor_rollout_ref.rollout.val_kwargs.temperature=0.3", "actor_rollout_ref.rollout.val_kwargs.top_p=0.8"
    validate(recipe_with("brorl", *flags, "data.max_response_length=77"), [scored, lost], log)
    assert log.record_validation.call_args.kwargs == {
        "gaps": {"sums": Gaps(missing=3, timeouts=1, errors=2), "lost": Gaps(missing=1)},
        "sampling": {"temperature": 0.3, "top_p": 0.8, "top_k": -1, "max_tokens": 77},
        "prompt_hashes": [(group.prompt_hash, group.problem) for group in (scored, lost)],
    }


@pytest.mark.parametrize("name", ["odd", "pred", "reward"])
def test_validation_measures_and_dumps_any_extra(finalizer, recipe_with, tmp_path, name):
    values = [*NOT_FINITE, *NOT_NUMBERS, None]
    finalizer = finalizer()
    groups = [settled(finalizer, [(1, {name: value})], VALIDATION, str(uid)) for uid, value in enumerate(values + ONES)]
    groups.append(settled(finalizer, [(1, {name: 1}), (1, {name: [1, 2]}), (1, {name: "text"})], VALIDATION))
    groups.append(settled(finalizer, [(1, {})], VALIDATION, "bare"))
    metrics = validate(recipe_with("brorl", f"trainer.validation_data_dir={tmp_path}"), groups)
    assert metrics["val-core/sums/acc/pass@1"] == 1
    assert all(map(math.isfinite, metrics.values()))
    shown = {"odd": "val-aux/sums/odd/mean@1", "pred": "val-core/sums/reward/maj@3/mean"}
    assert metrics[shown.get(name, "val-core/sums/reward/mean@3")] == 1
    dumped = [json.loads(line) for line in (tmp_path / "0.jsonl").read_text().splitlines()]
    assert [row[name] for row in dumped[-4:]] == ([1] * 4 if name == "reward" else [1, [1, 2], "text", None])


@pytest.mark.parametrize(
    ("score", "info", "right_at", "is_right"),
    [
        (0.1, {"acc": 0.1}, 1, False),  # verl copies a plain number
        (-1, {"acc": -1}, 1, False),
        (0.7 + 0.2 + 0.1, {"acc": 0.7 + 0.2 + 0.1}, 1, True),
        (0.2, {"acc": True}, 1, True),
        (1.1, {"acc": 0.5}, 1, False),
        (np.float32(0.9), {}, 0.9, True),
        (1, {}, 2, False),
    ],
)
def test_right_means_that_acc_or_else_the_score_reaches_right_at(finalizer, score, info, right_at, is_right):
    group = settled(finalizer("reward"), [(score, info, right_at)])
    metrics = group_metrics.report([group], n=1, with_experts=False, scored=True).metrics
    assert metrics["brorl/rollout/accuracy"] == metrics.get("brorl/reward/acc", is_right) == is_right


@pytest.mark.parametrize(("scores", "warnings"), [((0.2, 0.9), 1), ((0.2, 1), 0), ((0, 0), 0)])
def test_scores_that_vary_and_never_reach_right_at_are_named(finalizer, recipe_with, caplog, scores, warnings):
    config = recipe_with("grpo")
    sampler = BaseSampler(config, GroupTracker(load_settings(config), 2, 1, print))
    for _ in range(5):
        sampler._judged = [settled(finalizer(), [(score, {"acc": score}) for score in scores])]
        sampler.report_step()
    assert caplog.text.count("0.2 to 0.9") == caplog.text.count("brorl.right_at=1") == warnings
    assert caplog.text.count("right_at") == warnings


@pytest.mark.parametrize(("positions", "term"), [(100, 0.5), (2, 0)])
def test_the_length_term_is_least_for_the_longest_response_that_can_be_written(recipe_with, positions, term):
    """The prompt and the response have one token each."""
    config = recipe_with("brorl", "data.max_response_length=2", "brorl.length_term.weight=1")
    finalizer = RowFinalizer(
        config, load_settings(config), context=rollout_context(config.actor_rollout_ref.rollout, positions)
    )
    (row,) = settled(finalizer, [(1, {"acc": 1})]).outcome.rows
    assert row.score == pytest.approx(1 + term)
