import pytest

from verl_brorl.analysis import plots, sections
from verl_brorl.analysis.runs import Run
from verl_brorl.run_log import History, ProblemCount, Step


@pytest.fixture
def run(monkeypatch):
    """A run of two steps. Its plots come back as axes, not images."""
    monkeypatch.setattr(plots, "_svg", lambda axes: axes)
    validations = {
        0: [ProblemCount("big", "a", 2, 0), ProblemCount("big", "b", 2, 1), ProblemCount("small", "c", 2, 2)],
        2: [ProblemCount("big", "a", 2, 1), ProblemCount("big", "b", 2, 2), ProblemCount("small", "c", 2, 2)],
    }
    return Run("run", History({1: Step(60, 100, 8, 0.25), 2: Step(120, 300, 8, 0.5)}, validations))


def points(axes):
    return [line.get_xydata().tolist() for line in axes.get_lines()]


def test_plots_show_the_logged_figures(run):
    before_and_after, validation, training = sections.plot_sections([run])
    panels = {caption: axes for row in before_and_after.rows for caption, axes in row}
    assert points(panels["big: pass@k"]) == [[[1, 0.25], [2, 0.5]], [[1, 0.75], [2, 1.0]]]
    assert [bar.get_height() for bar in panels["big: problems gained and lost"].patches] == [1, 0]
    assert points(panels["big: accuracy"]) == [[[0, 0.25], [2, 0.75]]]
    assert points(dict(validation.rows[0])["Against generated tokens"]) == [[[0, 0.5], [400, 2.5 / 3]]]
    against_time = dict(training.rows[0])["Against time"]
    assert (points(against_time), against_time.get_xlabel()) == ([[[1, 0.25], [3, 0.5]]], "minutes of training")


def test_says_so_when_small_sources_are_not_plotted(run, monkeypatch):
    monkeypatch.setattr(sections, "MAX_PLOTTED_SOURCES", 1)
    section = sections.plot_sections([run])[0]
    assert {caption.split(":")[0] for row in section.rows for caption, _ in row} == {"(all sources)", "big"}
    assert "Only the 1 largest of 2 sources" in section.explanation
