"""`evaluate` with a judge: one that grades, costs money and limits its calls."""

import json
import re
from pathlib import Path

import pytest

from support import tiny
from support.chat_server import chat_server
from verl_brorl.cli import main
from verl_brorl.run_log import read_history

pytestmark = pytest.mark.costly


@pytest.fixture
def server():
    with chat_server(lambda request: {"content": "#### 1"}) as server:
        yield server


def judge(*lines):
    """Each call leaves a mark in the file `calls`."""
    body = "".join(f"    {line}\n" for line in ("print(end='.', file=open('calls', 'a'), flush=True)", *lines))
    Path("judge.py").write_text(f"import os, time\ndef score(ground_truth, extra_info, **_):\n{body}")


def evaluate(server, *flags, scorer=None, **options):
    """Returns the exit status, the right samples and all samples."""
    options = json.dumps({"scorers": {"*": scorer or f"{Path.cwd()}/judge.py:score"}} | options)
    command = ["evaluate", "pupil", "data.parquet", "--server", server.url, "--out", "eval", "--reward-kwargs", options]
    status = main([*command, *flags])
    counts = read_history("eval").validations[0]
    return status, sum(count.correct for count in counts), sum(count.samples for count in counts)


def test_a_best_score_below_right_at_is_named_and_another_right_at_costs_nothing(server, capsys, rows):
    judge("return 0.9 if ground_truth == '1' else 0.1")
    assert evaluate(server, "--samples", "8") == (0, 0, 32)
    printed = capsys.readouterr().out
    assert re.search(r"mean score.*\n.* 0\.00% +0\.3 ", printed)
    assert re.search(r'sums: .* 0\.9 .*right_at is 1\..*"right_at": 0\.9 in --reward-kwargs', printed)
    assert "Get traces" not in printed
    assert evaluate(server, "--samples", "8", right_at=0.9) == (0, 8, 32)
    assert [row["pass_rate"] for row in rows("eval/pass_rates.parquet")] == [1, 0, 0, 0]
    assert "right_at" not in capsys.readouterr().out
    assert evaluate(server, "--samples", "8") == (0, 0, 32)
    assert len(server.requests) == len(Path("calls").read_text()) == 32


def test_another_right_at_is_compared_with_acc_where_the_judge_gives_one(server):
    judge("return {'score': 0.9, 'acc': 0.8 if ground_truth == '1' else 0}")
    assert (evaluate(server), evaluate(server, right_at=0.8)) == ((0, 0, 4), (0, 1, 4))
    assert Path("calls").read_text() == "...."


def test_another_right_at_reaches_verls_own_scorer(server):
    tiny.save_rows("data.parquet", [tiny.problem(0, "openai/gsm8k")])
    assert (evaluate(server, scorer="verl"), evaluate(server, scorer="verl", right_at=2)) == ((0, 1, 1), (0, 0, 1))


def test_a_judge_that_takes_one_call_at_a_time_loses_no_sample(server):
    judge("os.mkdir('busy')", "time.sleep(0.05)", "os.rmdir('busy')", "return 1")
    assert evaluate(server, "--samples", "8") == (0, 32, 32)


def test_the_reward_gets_the_question(server):
    judge("return extra_info['question'] == f\"{extra_info['index']}+1\"")
    assert evaluate(server) == (0, 4, 4)
