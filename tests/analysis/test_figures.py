from dataclasses import replace

import pytest

from verl_brorl.analysis import figures, plots
from verl_brorl.analysis.costs import COMPUTE, GENERATED, TIME
from verl_brorl.analysis.figures import Figures
from verl_brorl.analysis.report import compare
from verl_brorl.analysis.runs import Run
from verl_brorl.run_log import Gaps, History, ProblemCount, Step


@pytest.fixture
def run():
    validations = {
        0: [ProblemCount("big", "a", 2, 0), ProblemCount("big", "b", 2, 1), ProblemCount("small", "c", 2, 2)],
        2: [ProblemCount("big", "a", 2, 1), ProblemCount("big", "b", 2, 2), ProblemCount("small", "c", 2, 2)],
    }
    last = Step(120, 300, 8, 0.5, token_entropy=1.5, reward=-0.5, reward_parts={"format": 0.75})
    return Run("run", History({1: Step(60, 100, 8, 0.25), 2: last}, validations))


def points(panel):
    return [list(zip(line.x, line.y, strict=True)) for line in panel.lines]


def panels_of(runs, cost=GENERATED):
    """By title."""
    drawn = Figures(runs, cost, compare(runs, cost))
    return {each.title: each for each in (*drawn.headline(), *drawn.benchmarks(), *drawn.training())}


def test_plots_show_the_logged_figures(run):
    assert {title: points(panel) for title, panel in panels_of([run]).items()} == {
        "Validation's pass@1": [[(0, 0.625), (400, 0.875)]],
        "Validation's pass@2": [[(0, 0.75), (400, 1)]],
        "pass@k, at first (dashed) and at last": [[(1, 0.875), (2, 1)], [(1, 0.625), (2, 0.75)]],
        "big: pass@1": [[(0, 0.25), (400, 0.75)]],
        "small: pass@1": [[(0, 1), (400, 1)]],
        "Training accuracy": [[(1, 0.25), (2, 0.5)]],
        "Mean reward": [[(2, -0.5)]],
        "Reward: format": [[(2, 0.75)]],
        "Response length": [[(1, 12.5), (2, 37.5)]],
        "Entropy": [[(2, 1.5)]],
    }
    against_time = panels_of([run], TIME)["Validation's pass@1"]
    assert (against_time.x_label, points(against_time)) == ("minutes", [[(0, 0.625), (3, 0.875)]])


def test_a_score_of_100_percent_has_a_band(run):
    assert panels_of([run])["small: pass@1"].lines[0].band[:, 0] == pytest.approx([0.025, 1])


def test_a_continued_run_is_drawn_after_its_parent_on_the_problems_that_both_have(run):
    history = History({3: Step(60, 50, 8, 0.75)}, {3: [ProblemCount("big", "a", 2, 2)]})
    panel = panels_of([run, Run("child", history, parent=run)])["Validation's pass@1"]
    assert points(panel) == [[(0, 0), (400, 0.5)], [(450, 1)]]


def test_only_the_largest_benchmarks_are_plotted(run, monkeypatch):
    monkeypatch.setattr(figures, "MAX_PANELS", 1)
    assert panels_of([run]).keys() & {"big: pass@1", "small: pass@1"} == {"big: pass@1"}


def test_seeds_are_one_line_against_compute_with_their_range_as_its_band():
    def seed(name, update, right):
        counts = {step: [ProblemCount("s", "p", 10, count)] for step, count in enumerate((0, right))}
        return Run(name, History({1: Step(1, 10, 1, None, trained_tokens={"update": update})}, counts), group="g")

    panel = panels_of([seed("a", 30, 2), seed("b", 130, 8), seed("c", 30, 5)], COMPUTE)["Validation's pass@1"]
    # At a compute of 100, b is a quarter of its way to 0.8.
    assert points(panel) == [[(0, 0), (100, pytest.approx(0.3))]]
    assert panel.lines[0].band[:, 1] == pytest.approx([0.2, 0.5])


def test_an_earlier_logs_entropy_shares_no_axis_and_groups_have_their_shares():
    shares = {"all_wrong": 0.5, "mixed": 0.375, "all_right": 0.125}
    steps = {"new": Step(1, 0, 1, None, entropy=9, token_entropy=0.4, groups=shares)}
    steps |= {"old": Step(1, 0, 1, None, entropy=0.01), "older": Step(1, 0, 1, None, entropy=0.5)}
    runs = [Run(name, History({1: step})) for name, step in steps.items()]
    shown = [points(panel) for panel in Figures(runs, COMPUTE, None).training()]
    assert shown == [[[(1, value)]] for value in (0.5, 0.375, 0.125, 0.4, 0.01, 0.5)]


def test_a_validation_with_gaps_is_starred(run):
    panels = panels_of([Run("run", replace(run.history, gaps={2: {"big": Gaps(errors=1)}}))])
    stars = [panels[title].lines[0].stars.tolist() for title in ("Validation's pass@1", "big: pass@1", "small: pass@1")]
    assert stars == [[[400, 0.875]], [[400, 0.75]], []]


def test_a_long_runs_points_are_means_of_steps(monkeypatch):
    monkeypatch.setattr(figures, "MAX_POINTS", 2)
    steps = {step: Step(1, 1, 1, step / 10) for step in range(1, 7)}
    (line,) = points(panels_of([Run("run", History(steps))])["Training accuracy"])
    assert line == [(2, pytest.approx(0.2)), (5, pytest.approx(0.5))]


@pytest.mark.costly
def test_a_figure_holds_its_legend_whatever_the_names(run):
    names = ["_$x^$ <b>", "强化学习"]
    panel = panels_of([replace(run, name=name) for name in names])["Validation's pass@1"]
    image = plots.as_svg([panel], names).decode()
    assert [f">{name}</text>" in image for name in ("_$x^$ &lt;b&gt;", names[1])] == [True, True]
