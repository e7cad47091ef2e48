import json

import pytest

from verl_brorl.cli import main

SMALL = ["simulate", "--vocabulary", "300", "--correct", "20", "--steps", "5"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_json_is_all_that_is_printed_and_the_plot_is_written(tmp_path, capsys):
    assert main([*SMALL, "--rollouts", "1", "512", "--json"]) == 0
    one, many = json.loads(capsys.readouterr().out)
    assert (one["rollouts"], many["rollouts"]) == (1, 512)
    assert one["correct_mass"] < one["initial_correct_mass"] < many["correct_mass"]
    assert (tmp_path / "brorl_simulation.png").read_bytes().startswith(b"\x89PNG")


def test_prints_a_row_for_each_n(tmp_path, capsys):
    assert main([*SMALL, "--rollouts", "4", "2048", "--out", "new/plot.svg"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["N", "4", "2,048"]
    assert "<svg" in (tmp_path / "new" / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rollouts 16 0", "--rollouts must lie between 1 and"),
        ("--rollouts" + " 4" * 21, "1 to 20 values"),
        ("--vocabulary 10000000000", "--vocabulary must"),
        ("--correct 300", "--correct must lie between 1 and 299"),
        ("--steps 0", "--steps must"),
        ("--lr nan", "--lr must"),
        ("--seed -1", "--seed must"),
        ("--out plot.txt", "ends in .png"),
    ],
)
def test_refuses_what_cannot_work(tmp_path, capsys, flags, message):
    assert main([*SMALL, *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_full_size_agrees_with_an_independent_simulation(capsys):
    assert main(["simulate", "--rollouts", "16", "512", "51200", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert [result["correct_mass"] for result in results] == pytest.approx([0.607, 0.634, 0.647], abs=0.002)
    assert [result["improved_share"] for result in results] == pytest.approx([0.32, 0.63, 1.0], abs=0.02)
