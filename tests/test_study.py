"""The study's tasks are sound, its loop learns, and the manual's tables follow from its scores."""

from itertools import islice

import numpy as np
import pytest

from benchmarks.study import multiplication, runs, summary
from benchmarks.study.arms import ARMS, STUDIES
from benchmarks.study.cipher import CIPHER
from benchmarks.study.loop import Loop
from benchmarks.study.sampling import count_correct, sample, scores
from benchmarks.study.task import joined, load_model

TASKS = pytest.mark.parametrize("task", [CIPHER, multiplication.MULTIPLICATION], ids=lambda task: task.name)


def test_the_manuals_tables_follow_from_the_committed_scores():
    published = {name: table for _, name, table, _ in summary.TABLE.findall(summary.PAGE.read_text())}
    assert published == summary.tables(summary.PUBLISHED)
    assert set(published) == {*STUDIES, "main_ppo"}


@TASKS
def test_a_trace_earns_its_own_answer_and_no_other(task):
    assert multiplication.problem(4821, 7).trace == "107214857433"
    for problem, other in zip(task.held_out, task.held_out[1:], strict=False):
        assert task.is_right(problem, task.trace_ids(problem))
        assert not task.is_right(other, task.trace_ids(problem))
        assert not task.is_right(problem, (*task.trace_ids(problem)[:-1], 1))
        assert task.prompt_ids(problem) == tuple(task.tokenizer.encode(f"{problem.prompt}="))


@TASKS
def test_no_held_out_problem_is_trained_on(task):
    assert not set(islice(task.problems(1), 20_000)) & set(task.held_out)


@TASKS
def test_shared_prefixes_sample_each_response_with_its_own_probability(task):
    model, problems = load_model(summary.PUBLISHED / task.name), task.held_out[::128]
    for problem, found in zip(
        problems, sample(model, task, problems, [2000] * 2, np.random.default_rng(0)), strict=True
    ):
        ids, mask = joined([(task.prompt_ids(problem), response := max(found, key=found.get))])
        log_probs = model(ids).logits[0, :-1].log_softmax(-1).gather(-1, ids[0, 1:, None])[mask[0, 1:]]
        expected = 2000 * log_probs.sum().exp().item()
        assert sum(found.values()) == 2000
        assert found[response] == pytest.approx(expected, abs=4 * expected**0.5)


def test_a_rate_is_chosen_on_the_tuning_seeds_alone():
    def curve(middle, end):
        return runs.Curve([[0, 0, 0, 0, 0], [1, 50_000, 0, middle, 0], [2, 200_000, 0, end, 0]])

    curves = {run: curve(90, 91 + (run.rate == 1e-3)) for run in runs.tuning_runs("cipher")}
    curves[runs.Run("cipher", "grpo", 3e-3, 1)] = curve(100, 100)
    assert runs.chosen_rate(curves, "cipher", "grpo") == 1e-3
    curves |= {run: curve(98, 80) for run in runs.tuning_runs("cipher") if run.rate == 3e-4}
    assert runs.chosen_rate(curves, "cipher", "grpo") == 3e-4


@pytest.mark.costly
@pytest.mark.parametrize("arm", ["adaptive_experts", "prorl"])
def test_the_loop_learns_the_cipher(arm):
    loop = Loop(CIPHER, ARMS[arm], load_model(summary.PUBLISHED / "cipher"), CIPHER.passes(0), 1e-3, 0)
    while loop.cost < 10_000:
        loop.step()
    assert scores(count_correct(loop.model, CIPHER))["pass@1"] > 15
