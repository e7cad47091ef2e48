import re

import pytest

from verl_brorl.cli import main


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("verl_brorl.analysis.plots.as_svg", lambda panels, methods: b"")


@pytest.fixture
def report(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns what it printed with single spaces between the columns."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, details=True):
        assert main(["report", *arguments, *["--details"] * details]) == 0
        return re.sub("(?m)^ ", "", re.sub(" +", " ", capsys.readouterr().out))

    return run
