"""The study's tasks are sound, its loop learns, and the manual's tables follow from its scores."""

import copy
import dataclasses
from itertools import islice

import numpy as np
import pytest
import torch

from benchmarks.study import multiplication, runs, summary, tables, verdict
from benchmarks.study.arms import ARMS, CANDIDATES, ONE_FLAG, STUDIES
from benchmarks.study.cipher import CIPHER
from benchmarks.study.loop import Loop, config_of
from benchmarks.study.maze import MAZE
from benchmarks.study.replay import Buffer, Replay
from benchmarks.study.reward import MOVES, PASSAGES
from benchmarks.study.sampling import count_correct, sample, scores
from benchmarks.study.task import load_model
from benchmarks.study.trees import Responses

TASKS = pytest.mark.parametrize("task", [CIPHER, multiplication.MULTIPLICATION, MAZE], ids=lambda task: task.name)


def test_the_manuals_tables_follow_from_the_committed_scores():
    pages = "".join(page.read_text() for page in summary.PAGES)
    published = {name: table for _, name, table, _ in summary.TABLE.findall(pages)}
    assert published == summary.all_tables(summary.PUBLISHED)
    assert set(published) >= {*STUDIES.keys() - ONE_FLAG, "headline", "one_flag", "choice", "main_ppo"}


def test_the_method_and_the_recipe_ship_what_the_rule_chose():
    chosen = ARMS[verdict.choice(runs.load(summary.PUBLISHED))]
    assert (chosen.rate_factor, chosen.replay) == (1, None)  # the package has neither
    assert config_of(ARMS["my_adaptive"], MAZE).brorl == config_of(chosen, MAZE).brorl
    assert config_of(ARMS["adaptive"], MAZE).brorl.grow == config_of(chosen, MAZE).brorl.grow


@pytest.mark.parametrize(("price", "share"), [(0.2, 2200 / 3600), (1, 3000 / 6000), (2, 4000 / 9000)])
def test_a_cost_is_a_share_of_that_at_which_grpo_peaks(price, share):
    grpo = runs.Curve([[0, 0, 0, 0, 0], [1, 3000, 3000, 20, 0], [2, 5000, 5000, 18, 0]])
    ours = runs.Curve([[0, 0, 0, 0, 0], [1, 8000, 4000, 80, 0]])
    assert tables.share_of_grpos_cost([ours], [grpo], 10_000, price) == pytest.approx(share)
    assert tables.share_of_grpos_cost([grpo], [grpo], 10_000, price) == 1
    assert tables.share_of_grpos_cost([runs.Curve([[0] * 5, [1, 10_000, 0, 19, 0]])], [grpo], 10_000, price) == np.inf


@TASKS
def test_a_trace_earns_its_own_answer_and_no_other(task):
    assert multiplication.problem(4821, 7).trace == "107214857433"
    for problem, other in zip(task.held_out, task.held_out[1:], strict=False):
        assert task.is_right(problem, task.trace_ids(problem))
        assert task.is_right(other, task.trace_ids(problem)) == (other.trace == problem.trace)
        assert not task.is_right(problem, (*task.trace_ids(problem)[:-1], 1))
        assert task.prompt_ids(problem) == tuple(task.tokenizer.encode(f"{problem.prompt}="))


@TASKS
def test_no_held_out_problem_is_trained_on(task):
    assert not set(islice(task.problems(1), 2_000 if task is MAZE else 20_000)) & set(task.held_out)


def test_a_maze_is_a_tree_that_allows_detours_but_no_step_through_a_wall():
    cells = dict(zip(PASSAGES.values(), PASSAGES, strict=True))
    for maze in MAZE.held_out[:20]:
        reached = {(0, 0)}
        for _ in range(35):
            reached |= {cell for door in maze.prompt if reached & set(cells[door]) for cell in cells[door]}
        assert (len(maze.prompt), len(reached)) == (35, 36)
        back = dict(zip("v>", "^<", strict=True))[maze.trace[0]]
        ways = {maze.trace[0] + back + maze.trace: True, back + maze.trace[0] + maze.trace: False}
        ways |= {maze.trace + move: False for move in MOVES}
        assert {way: MAZE.is_right(maze, MAZE.trace_ids(maze._replace(trace=way))) for way in ways} == ways


def plain_log_probs(model, context, response):
    logits = model(torch.tensor([context + response])).logits[0, len(context) - 1 : -1]
    return logits.log_softmax(-1)[range(len(response)), response]


@pytest.mark.parametrize("one_tree", [False, True])
def test_trees_give_each_rows_own_probabilities_and_gradient(one_tree, monkeypatch):
    monkeypatch.setattr("benchmarks.study.trees._BLOCK", 8)
    model, rng = load_model(summary.PUBLISHED / "maze").double(), np.random.default_rng(0)
    rows = [[tuple(rng.integers(1, 3, rng.integers(1, 5)).tolist()) for _ in "ab"] for _ in range(40)]
    ours, _ = Responses([(one_tree or context, context, response) for context, response in rows]).log_probs(model)
    plain = torch.cat([plain_log_probs(model, *row) for row in rows]).float()
    weights, embedding = torch.tensor(rng.normal(size=len(plain)).tolist()), model.model.embed_tokens.weight
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(each @ weights, embedding) for each in (ours, plain)), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("one_tree", [False, True])
@pytest.mark.parametrize("task", [CIPHER, multiplication.MULTIPLICATION], ids=lambda task: task.name)
def test_shared_starts_sample_each_response_with_its_own_probability(task, one_tree, monkeypatch):
    monkeypatch.setattr(type(task), "shares_trees", one_tree)
    monkeypatch.setattr("benchmarks.study.sampling._ROLLOUTS_A_TREE", 4000)
    model, prompts = load_model(summary.PUBLISHED / task.name), list(map(task.prompt_ids, task.held_out[128::-64]))
    for prompt, found in zip(prompts, sample(model, task, prompts, [2000] * 3, np.random.default_rng(0)), strict=True):
        expected = 2000 * plain_log_probs(model, prompt, response := max(found, key=found.get)).sum().exp().item()
        assert sum(found.values()) == 2000
        assert found[response] == pytest.approx(expected, abs=4 * expected**0.5)


def test_a_rate_is_chosen_on_the_tuning_seeds_alone():
    def curve(middle, end):
        return runs.Curve([[0, 0, 0, 0, 0], [1, 50_000, 0, middle, 0], [2, 200_000, 0, end, 0]])

    curves = {run: curve(90, 91 + (run.rate == 1e-3)) for run in runs.tuning_runs("cipher", ["grpo"])}
    curves[runs.Run("cipher", "grpo", 3e-3, 1)] = curve(100, 100)
    assert runs.chosen_rate(curves, "cipher", "grpo") == 1e-3
    curves |= {run: curve(98, 80) for run in runs.tuning_runs("cipher", ["grpo"]) if run.rate == 3e-4}
    assert runs.chosen_rate(curves, "cipher", "grpo") == 3e-4


def finished_study(**ends):
    """Runs the stages. A keyword is a task and an arm, with its gains. The others gain 20 and 40, steadily."""
    curves = {}
    while missing := {
        run: cost for run, cost in verdict.wanted_runs(curves).items() if not runs.finished(curves, [run], cost)
    }:
        for run, cost in missing.items():
            budget, end = STUDIES[run.study].budget, ends.get(f"{run.study.removeprefix('flag_')}__{run.arm}", (20, 40))
            end = np.array(end) * cost / budget + run.seed % 2 / 10 + (run.rate == STUDIES[run.study].rates[1]) / 100
            curves[run] = runs.Curve([[0, 0, 0, 0, 0], [1, cost, 0, *end]])
    return curves


@pytest.mark.parametrize(
    ("ends", "chosen"),
    [
        ({"maze__lean_x3": (30, 40)}, "lean_x3"),
        ({"maze__lean_x3": (30, 40), "maze__lean_x2": (25, 40), "cipher__lean_x3": (19, 40)}, "lean_x2"),
        ({"maze__lean_x3": (30, 40), "maze__lean_x1": (21, 40), "sums__lean_x3": (20, 38)}, "lean_x1"),
        ({"maze__lean_x3": (30, 40), "maze__replay_x2": (32, 40)}, "lean_x3"),
        ({"maze__lean_x3": (30, 40), "maze__replay_x2": (45, 40)}, "replay_x2"),
    ],
)
def test_the_rule_that_picks_the_default(ends, chosen):
    curves = finished_study(**ends)
    assert verdict.choice(curves) == chosen
    assert verdict.choice({run: curve for run, curve in curves.items() if run.seed > 100}) == chosen
    assert verdict.choice({run: curve for run, curve in curves.items() if run.study != "flag_sums"}) is None
    reported = runs.reported(curves, "flag_maze")
    assert list(reported) == ["my_grpo", "my_grpo_small", chosen]
    assert reported[chosen][0] == pytest.approx(1e-4 * CANDIDATES[chosen].rate_factor)


def test_replay_waits_for_a_full_buffer_and_uses_each_kept_group_a_few_times():
    buffer = Buffer(Replay(uses=3, highest_pass_rate=0.25), 2, np.random.default_rng(0))
    steps = [list(buffer.mini_batches([(0.2, [step]), (0.5, ["common"])])) for step in range(107)]
    assert (steps[:7], sum(map(len, steps))) == ([[]] * 7, 3 * 100 / 2)
    assert all(step - 64 < row <= step for step, batches in enumerate(steps) for rows in batches for row in rows)


@pytest.mark.costly
def test_a_replayed_row_has_the_probabilities_of_the_model_that_wrote_it(monkeypatch):
    monkeypatch.setattr("benchmarks.study.replay.LEAST_MINI_BATCHES", 1)
    first = load_model(summary.PUBLISHED / "multiplication")
    loop = Loop(
        multiplication.MULTIPLICATION,
        ARMS["replay_x1"],
        copy.deepcopy(first),
        multiplication.MULTIPLICATION.passes(0),
        1e-3,
        0,
    )
    loop.step()
    rows = [row for group in loop._buffer._steps[0] for row in group]
    assert loop.rows > 4 * len(rows) > 0
    expected = torch.cat([plain_log_probs(first, row.tokens[0], row.tokens[2]) for row in rows])
    batch = loop._replayed(rows)
    torch.testing.assert_close(torch.stack([batch.old, batch.reference]), expected.expand(2, -1), atol=1e-4, rtol=0)
    assert batch.weights.sum() == pytest.approx(1)


@pytest.mark.costly
def test_the_loop_continues_prefixes_skips_prompts_and_reuses_successes():
    flags = (*ARMS["own"].flags, *ARMS["skipping"].flags, "brorl.expert.use=prefix")
    arm = dataclasses.replace(ARMS["adaptive"], flags=flags)
    problems = (problem for _ in range(99) for problem in MAZE.held_out[:32])
    loop = Loop(MAZE, arm, load_model(summary.PUBLISHED / "maze"), problems, 1e-4, 0)
    loop.step()
    kept = dict(loop._prompt_tracker.successes.by_problem)
    prefixed = [group for group in loop._new_groups() if group.outcome.prefixed]
    assert prefixed
    assert loop._prompt_tracker._skipped
    for group in prefixed:
        trace = tuple(kept[group.problem].token_ids.tolist())
        assert {row.tokens[1] for row in group.outcome.prefixed} == {trace[: (len(trace) - 1) // 2]}
        assert max(row.response_len for row in group.outcome.prefixed) <= MAZE.response_limit


@pytest.mark.costly
@pytest.mark.parametrize("arm", ["adaptive_experts", "prorl"])
def test_the_loop_learns_the_cipher(arm):
    loop = Loop(CIPHER, ARMS[arm], load_model(summary.PUBLISHED / "cipher"), CIPHER.passes(0), 1e-3, 0)
    while loop.cost < 10_000:
        loop.step()
    assert scores(count_correct(loop.model, CIPHER), CIPHER)[0] > 15
