import re
from dataclasses import replace

import pytest
from matplotlib.collections import PathCollection

from verl_brorl.analysis import page, plots
from verl_brorl.analysis.runs import COMPUTE, GENERATED, Run
from verl_brorl.run_log import Gaps, History, ProblemCount, Step


@pytest.fixture
def run(monkeypatch):
    """A run of two steps. Its plots come back as axes, not images."""
    monkeypatch.setattr(plots, "_svg", lambda axes: axes)
    validations = {
        0: [ProblemCount("big", "a", 2, 0), ProblemCount("big", "b", 2, 1), ProblemCount("small", "c", 2, 2)],
        2: [ProblemCount("big", "a", 2, 1), ProblemCount("big", "b", 2, 2), ProblemCount("small", "c", 2, 2)],
    }
    return Run("run", History({1: Step(60, 100, 8, 0.25), 2: Step(120, 300, 8, 0.5, token_entropy=1.5)}, validations))


def points(axes):
    return [line.get_xydata().tolist() for line in axes.get_lines()]


def plots_of(runs, cost=COMPUTE):
    """By caption. Of two with the same one, the first."""
    return dict(reversed([plot for part in page.plot_sections(runs, cost) for row in part.rows for plot in row]))


def test_plots_show_the_logged_figures(run):
    before_and_after, validation, training, _ = page.plot_sections([run], GENERATED)
    panels = {caption: axes for row in before_and_after.rows for caption, axes in row}
    assert points(panels["big: pass@k"]) == [[[1, 0.25], [2, 0.5]], [[1, 0.75], [2, 1.0]]]
    assert [bar.get_height() for bar in panels["big: solved at one end only"].patches] == [1, 0]
    assert points(panels["big: accuracy"]) == [[[0, 0.25], [400, 0.75]]]
    assert points(dict(validation.rows[0])["Against generated tokens"]) == [[[0, 0.625], [400, 0.875]]]
    against_time = dict(training.rows[0])["Against time"]
    assert (points(against_time), against_time.get_xlabel()) == ([[[1, 0.25], [3, 0.5]]], "minutes of training")
    assert [points(axes) for _, axes in training.rows[2]] == [[[[1, 12.5], [2, 37.5]]], [[[2, 1.5]]]]


def test_scores_have_an_interval_and_no_negative_axis(run):
    panels = plots_of([run])
    (band,) = panels["big: accuracy"].collections
    # The pass rates 0 and 0.5 have a standard error of 0.25.
    assert sorted({y for x, y in band.get_paths()[0].vertices if x == 0}) == pytest.approx([0.25 - 0.49, 0.25 + 0.49])
    assert min(axes.get_ylim()[0] for axes in panels.values()) >= 0


def test_a_continued_run_is_drawn_after_its_parent(run):
    history = History({3: Step(60, 50, 8, 0.75)}, {3: [ProblemCount("big", "a", 2, 2)]})
    validation = page.plot_sections([run, Run("child", history, parent=run)], GENERATED)[1]
    assert points(dict(validation.rows[0])["Against generated tokens"])[1] == [[400, 0.875], [450, 1.0]]


def test_says_so_when_small_sources_are_not_plotted(run, monkeypatch):
    monkeypatch.setattr(page, "MAX_PLOTTED_SOURCES", 1)
    section = page.plot_sections([run], COMPUTE)[0]
    assert {caption.split(":")[0] for row in section.rows for caption, _ in row} == {"(all sources)", "big"}
    assert "Only the 1 largest of 2 sources" in section.explanation


def test_seeds_are_one_line_against_compute_with_their_deviation_as_its_band(run):
    def seed(name, update, right):
        counts = {step: [ProblemCount("s", "p", 10, count)] for step, count in enumerate((0, right))}
        return Run(name, History({1: Step(1, 10, 1, None, trained_tokens={"update": update})}, counts), group="g")

    axes = plots_of([seed("a", 30, 2), seed("b", 130, 8), seed("c", 30, 5)])["Against compute"]
    # At a compute of 100, b is a quarter of its way to 0.8.
    assert points(axes) == [[[0, 0], [100, pytest.approx(0.3)]]]
    edges = {y for x, y in axes.collections[0].get_paths()[0].vertices if x == 100}
    assert sorted(edges) == pytest.approx([0.3 - 0.03**0.5, 0.3 + 0.03**0.5])


def test_an_earlier_logs_entropy_shares_no_axis_and_groups_have_their_shares(run):
    shares = {"all_wrong": 0.5, "mixed": 0.375, "all_right": 0.125}
    steps = {"new": Step(1, 1, 1, 0, entropy=9, token_entropy=0.4, groups=shares)}
    steps |= {"old": Step(1, 1, 1, 0, entropy=0.01), "older": Step(1, 1, 1, 0, entropy=0.5)}
    panels = plots_of([Run(name, History({1: step})) for name, step in steps.items()])
    assert {caption: points(axes) for caption, axes in panels.items() if re.search("ntropy|groups", caption)} == {
        "Entropy": [[[1, 0.4]]],
        "old: entropy on the scale of its loss": [[[1, 0.01]]],
        "older: entropy on the scale of its loss": [[[1, 0.5]]],
        "All-wrong groups": [[[1, 0.5]]],
        "Mixed groups": [[[1, 0.375]]],
        "All-right groups": [[[1, 0.125]]],
    }


def test_a_validation_with_gaps_is_starred(run):
    panels = plots_of([Run("run", replace(run.history, gaps={2: {"big": Gaps(errors=1)}}))])
    stars = {
        caption: drawn.get_offsets().tolist()
        for caption, axes in panels.items()
        for drawn in axes.collections
        if isinstance(drawn, PathCollection)
    }
    assert (stars["Against steps"], stars["big: accuracy"]) == ([[2, 0.875]], [[400, 0.75]])
    assert "small: accuracy" not in stars
    assert {"big: pass@k*", "big: solved at one end only*", "small: pass@k"} <= panels.keys()


def test_a_long_runs_points_are_means_of_steps(run, monkeypatch):
    monkeypatch.setattr(page, "MAX_POINTS", 2)
    steps = {step: Step(1, 1, 1, step / 10) for step in range(1, 7)}
    (line,) = points(plots_of([Run("run", History(steps))])["Against steps"])
    assert line == [[2, pytest.approx(0.2)], [5, pytest.approx(0.5)]]
