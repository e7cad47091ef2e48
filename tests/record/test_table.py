"""The record against a plain list of each problem's visits, and against chance."""

from math import comb

import numpy as np
import pytest

from verl_brorl.files import records
from verl_brorl.record.successes import Success, Successes, is_rare
from verl_brorl.record.table import (
    VISIT,
    PromptHistory,
    PromptRecord,
    Status,
    make_visits,
    pool_visits_by_problem,
    problem_ids,
)
from verl_brorl.run_log import RunLog, read_history, visit_columns


def plain_history(visits):
    """Each visit is (step, samples, right, later samples, later right)."""
    kinds = ["right" if right == n else "mixed" if right + later else "wrong" for _, n, right, _, later in visits]
    run = next((back for back, kind in enumerate(reversed(kinds)) if kind != kinds[-1]), len(kinds))
    _, samples, right, later_samples, later_right = np.sum(visits[-4:], axis=0).tolist()
    solved = [step for step, _, right, _, later in visits if right + later] or [None]
    rate = right / samples or later_right / (samples + later_samples)
    return PromptHistory(len(visits), {"right": run, "wrong": -run, "mixed": 0}[kinds[-1]], rate, solved[0], solved[-1])


def plain_statuses(problems):
    statuses, chances = {}, {}
    for problem, visits in problems.items():
        solved = [bool(right + later) for _, _, right, _, later in visits]
        newly = solved[-1] and not solved[0]
        status = Status.NEWLY_SOLVED if newly else Status.SOMETIMES_SOLVED
        statuses[problem] = Status.ALWAYS_SOLVED if all(solved) else status if any(solved) else Status.NEVER_SOLVED
        if any(solved):
            samples, right = (sum(visit[place] for visit in visits) for place in (1, 2))
            before = sum(visit[1] for visit in visits[: len(solved) - solved[::-1].index(True)])
            chances[problem] = comb(before, right) / comb(samples, right)

    def forgotten(rate):
        ordered = sorted(chances.values())
        limit = max((p for rank, p in enumerate(ordered, 1) if p <= rate * rank / len(ordered)), default=-1)
        return {problem for problem, chance in chances.items() if chance <= limit}

    return statuses, forgotten


@pytest.mark.parametrize("seed", range(3))
def test_a_retry_leaves_the_record_as_if_its_visit_had_held_it(seed):
    rng, at_once, retried, waiting = np.random.default_rng(seed), PromptRecord(), PromptRecord(), []
    chances = rng.choice([0, 0.02, 0.2, 1], 30)
    for _ in range(40):
        visits = []
        for index in rng.permutation(30)[:10]:
            later = 0 if (right := rng.binomial(4, chances[index])) else int(rng.choice([0, 12]))
            visits.append((f"{index:016x}", 4, right, later, rng.binomial(later, chances[index])))
        at_once.add(1, make_visits(visits))
        retried.add(1, pool_visits_by_problem(make_visits([(*visit[:3], 0, 0) for visit in visits] + waiting)))
        waiting = [(name, 0, 0, later, right) for name, _, _, later, right in visits if later]
    assert not len(retried.add(1, make_visits([*waiting, ("f" * 16, 0, 0, 12, 1)])))  # the last has had no visit
    for name in set(at_once.rows.dtype.names) - {"prefix"}:
        assert np.array_equal(retried.rows[name], at_once.rows[name]), name
    assert (retried.counts(), retried.accuracy()) == (at_once.counts(), at_once.accuracy())


@pytest.mark.parametrize("seed", range(3))
def test_histories_and_statuses_equal_those_of_a_list_of_visits(seed, tmp_path):
    rng, record, problems = np.random.default_rng(seed), PromptRecord(), {}
    names = [f"{number:016x}" for number in rng.integers(2**64, size=60, dtype=np.uint64).tolist()]
    early, late = rng.choice([0, 0.02, 0.2, 0.9, 1], (2, 60))
    for step in range(1, 31):
        visits = []
        for index in rng.integers(60, size=20):  # a problem may come twice in a step
            chance, samples = (early if step < 15 else late)[index], int(rng.integers(1, 9))
            later = 0 if (right := rng.binomial(samples, chance)) else int(rng.choice([0, 56]))
            visits.append((names[index], samples, right, later, rng.binomial(later, chance)))
        new = [name for name in dict.fromkeys(visit[0] for visit in visits) if name not in problems]
        assert [visits[index][0] for index in record.add(step, make_visits(visits))] == new
        for name, *counts in visits:
            problems.setdefault(name, []).append((step, *counts))
        if step % 10 == 0:
            records.save_record(tmp_path, record, {})
            record = records.load_record(tmp_path)
    assert {name: record.history(name) for name in problems} == {n: plain_history(v) for n, v in problems.items()}
    found, (statuses, forgotten) = (
        dict(zip(problem_ids(record.rows), record.statuses(), strict=True)),
        plain_statuses(problems),
    )
    called = {name for name in found if found[name] == Status.FORGOTTEN}
    assert set() < forgotten(0.01 / 2**0.25) <= called <= forgotten(0.01)  # the record rounds chances up
    assert found == statuses | dict.fromkeys(called, Status.FORGOTTEN)
    assert record.counts() == {status: list(found.values()).count(status) for status in Status}
    rates = [sum(v[2] for v in visits[-4:]) / sum(v[1] for v in visits[-4:]) for visits in problems.values()]
    assert record.accuracy() == pytest.approx(np.mean(rates))
    assert record.history("0" * 16) == PromptHistory()


@pytest.mark.parametrize(("n", "base"), [(1, 1), (8, 1), (8, 0.5), (64, 0.5)])
def test_an_unchanged_model_forgets_nothing_even_where_failures_are_visited_less(n, base):
    rng, record = np.random.default_rng(0), PromptRecord()
    chances, streaks, called = rng.beta(0.3, 0.6, 2000), np.zeros(2000), []
    for step in range(40):
        drawn = np.flatnonzero(rng.random(2000) < np.maximum(base ** abs(streaks), 0.05))
        visits = np.zeros(len(drawn), VISIT)
        visits["problem"], visits["samples"], visits["right"] = drawn, n, rng.binomial(n, chances[drawn])
        record.add(step, visits)
        streaks[record.rows["problem"]] = record.rows["streak"]
        called.append(record.counts()[Status.FORGOTTEN])
    assert (record.rows["streak"][record.rows["solved_visits"] > 0] < 0).sum() > 30  # which fail at the moment
    assert called == [0] * 40


@pytest.mark.parametrize("solved", [0, 1])
def test_a_model_that_solves_almost_nothing_has_forgotten_nothing(solved):
    record = PromptRecord()
    record.add(1, make_visits((f"{number:x}", 8, number < solved, 0, 0) for number in range(1000)))
    assert list(record.counts().values()) == [1000 - solved, solved, 0, 0, 0]


def test_after_a_change_of_data_only_the_problems_met_again_count():
    record = PromptRecord()
    record.add(1, make_visits([("a", 8, 8, 0, 0), ("b", 8, 0, 0, 0)]))
    record.change_data()
    assert record.accuracy() is None
    assert record.add(2, make_visits([("b", 8, 4, 0, 0)])).tolist() == [0]
    assert (record.accuracy(), record.counts()[Status.NEWLY_SOLVED], sum(record.counts().values())) == (0.25, 1, 1)
    assert record.history("a").streak == 1


def test_the_oldest_successes_make_room_and_the_rest_come_back_from_a_checkpoint(tmp_path):
    ids = np.arange(100, dtype=np.int32)
    with_tools = Success(None, ids, np.float32(-0.1) * ids.astype(np.float32), ids % 3 > 0, num_turns=4)
    kept = Successes(3 * with_tools.size)
    for problem in "abcad":
        kept.keep(problem, with_tools)
    assert (list(kept.by_problem), kept.dropped) == (["c", "a", "d"], 1)
    kept.keep("c", Success("naïve"))
    records.save_record(tmp_path, PromptRecord(), kept.by_problem)
    (a, first), _, (c, last) = records.read_successes(tmp_path)
    assert (a, c, last, first.num_turns, first.size) == ("a", "c", Success("naïve"), 4, with_tools.size)
    assert all(
        np.array_equal(getattr(first, name), getattr(with_tools, name)) for name in ("token_ids", "log_probs", "mask")
    )


def test_which_successes_are_rare():
    assert [[right for right in range(n + 1) if is_rare(right, n)] for n in (1, 2, 8)] == [[], [1], [1, 2]]


def test_visits_follow_the_run_logs_resumes(tmp_path):
    def visits(right):
        return make_visits([("f" * 16, 8, right, 0, 0)])

    def step(log, number, right):
        figures = {"seconds": 1, "generated_tokens": 1, "rollouts": 8, "accuracy": 0}
        log.record_step(number, **figures, visits=visit_columns(visits(right)))

    log = RunLog(tmp_path, 0, visits=visit_columns(visits(7)))
    step(log, 1, 1), step(log, 2, 2), step(RunLog(tmp_path, 1, method={"n": 8}), 2, 0)
    history = read_history(tmp_path)
    found = [history.earlier_visits, *(each.visits for each in history.steps.values())]
    assert [each.tolist() for each in found] == [visits(right).tolist() for right in (7, 1, 0)]
    assert history.method == {"n": 8}


def test_a_torn_name_spoils_no_other(tmp_path):
    names = [records.ProblemName("train", "a", "sums", 3, "two\nlines"), records.ProblemName("val", "b", "s", None, "")]
    records.append_names(tmp_path, names[:1])
    with (tmp_path / records.NAMES_FILE).open("a") as file:
        file.write('["train", "c", "su')
    records.append_names(tmp_path, names[1:])
    assert list(records.read_names(tmp_path)) == names
