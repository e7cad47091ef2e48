"""The study's task is sound, and the manual's table is the one that its counts give."""

from benchmarks.study import summary, task
from benchmarks.study.reward import compute_score


def test_the_manuals_table_follows_from_the_committed_counts():
    published = summary.PAGE.read_text().split(summary.TABLE_MARK)[1].strip()
    assert published == summary.table(summary.PUBLISHED, summary.BUDGET)


def test_a_trace_earns_its_own_product_and_no_other():
    assert task.Problem(4821, 7).trace == "107214857433"
    for problem in task.HELD_OUT:
        assert compute_score("products", problem.trace, problem.gold)["acc"] == 1
        assert compute_score("products", problem.trace, str(int(problem.gold) + 1))["acc"] == 0


def test_no_held_out_problem_is_trained_on():
    assert not set(task.problems(20_000, 1, {4: 1})) & set(task.HELD_OUT)
