"""`evaluate` against an endpoint, and what `prepare` makes of its results."""

import re
import subprocess
import sys
import threading
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

from support import tiny
from support.chat_server import chat_server
from verl_brorl.cli import main
from verl_brorl.evaluation import results

pytestmark = pytest.mark.costly


def number(request):
    return int(request["messages"][0]["content"].partition("+")[0])


def pupil():
    """Of every four answers to prompt n, the first n are right; but all are for prompt 3."""
    asked, lock = Counter(), threading.Lock()

    def answer(request):
        with lock:
            asked[n := number(request)] += 1
            right = (asked[n] - 1) % 4 < (4 if n == 3 else n)
        return {"reasoning_content": f"try {asked[n]}", "content": f"#### {n + 1 if right else 99}"}

    return answer


def command(server, *flags):
    return ["evaluate", "pupil", "data.parquet", "--server", server.url, "--out", "eval", "--samples", "4", *flags]


def test_scores_shares_and_files(capsys, rows):
    with chat_server(pupil()) as server:
        assert main(command(server, "--samples", "8", "--temperature", "0.7", "--top-p", "0.9")) == 0
    printed = re.sub(" +", " ", capsys.readouterr().out)
    # With 0, 2, 4 and 8 right of 8, pass@2 is the mean of 0, 13/28, 22/28 and 1.
    assert "sums 4 32 43.75% 56.25% 69.29% 75.00% 7 0 0" in printed
    assert "sums 25.00% 25.00% 25.00% 43.93% 50.00%" in printed
    assert "+method=adaptive" in printed
    assert {(each["temperature"], each["top_p"], each["max_tokens"]) for each in server.requests} == {(0.7, 0.9, 8192)}
    assert len({each["seed"] for each in server.requests}) == 32
    rates = [(row["index"], row["prompt"], row["pass_rate"]) for row in rows("eval/pass_rates.parquet")]
    assert rates == [(0, "0+1", 0), (1, "1+1", 0.25), (2, "2+1", 0.5), (3, "3+1", 1)]
    assert main(["report", "eval"]) == 0
    assert "eval pass@1 - 43.75% 43.75%" in re.sub(" +", " ", capsys.readouterr().out)


def test_failures_are_retried_counted_and_drawn_again_and_the_key_is_never_shown(capsys, rows, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hidden")
    cut_off = {"content": "#### 1", "finish_reason": "length"}
    with chat_server(lambda request: 500 if number(request) == 2 else dict(cut_off)) as server:
        assert main(command(server, "--retries", "1")) == 1
        printed = capsys.readouterr()
        assert re.search(r" 12 +4\n.*Failed 4 times: InternalServerError.*Bearer \[key\]", printed.out, re.S)
        assert len(server.requests) == 12 + 2 * 4
        server.answer = lambda request: {"content": "#### 3"}
        assert main(command(server)) == 0
    assert len(server.requests) == 24
    assert Counter(row["finish_reason"] for row in rows("eval/responses.parquet")) == {"length": 12, "stop": 4}
    assert "sk-hidden" not in printed.out + printed.err + str([file.read_bytes() for file in Path("eval").iterdir()])


@pytest.mark.parametrize(("status", "message"), [(401, "Set OPENAI_API_KEY"), (404, "ends in /v1"), (400, "in a row")])
def test_a_server_that_takes_nothing_stops_it_early_and_binds_no_settings(capsys, status, message):
    tiny.save_rows("data.parquet", [tiny.problem(number) for number in range(500)])
    with chat_server(lambda request: status) as server:
        assert main(command(server, "--concurrency", "2")) == 2
        assert (message in capsys.readouterr().err, len(server.requests) < 70) == (True, True)
        server.answer = pupil()
        assert main(command(server, "--limit", "1")) == 0


def test_concurrency_is_bounded():
    open_now, peaks = [], []

    def answer(request):
        open_now.append(1)
        time.sleep(0.05)
        peaks.append(len(open_now))
        open_now.pop()
        return {"content": ""}

    with chat_server(answer) as server:
        assert main(command(server, "--concurrency", "3")) == 0
    assert max(peaks) == 3


def test_a_kill_neither_repeats_nor_loses_a_sample(capsys, rows):
    journal, killed = Path("eval/journal.jsonl"), threading.Event()

    def answer(request):
        if len(server.requests) > 6:
            killed.wait()
        return {"content": f"#### {request['seed']}"}

    with chat_server(answer) as server:
        script = f"from verl_brorl.cli import main; main({command(server, '--concurrency', '1')})"
        with subprocess.Popen([sys.executable, "-c", script]) as process:
            while len(server.requests) < 7:
                assert process.poll() is None
                time.sleep(0.02)
            assert main(command(server)) == 2
            process.kill()
        killed.set()
        assert "another `evaluate` is writing" in capsys.readouterr().err
        journal.write_bytes(journal.read_bytes()[:-20])  # the sixth line is torn
        assert main(command(server)) == 0
    responses = rows("eval/responses.parquet")
    assert sorted((row["index"], row["sample"]) for row in responses) == [(n, s) for n in range(4) for s in range(4)]
    assert (len({row["response"] for row in responses}), len(server.requests)) == (16, 7 + 11)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--temperature", "1"], "other settings: temperature"),
        (["--samples", "8"], "other settings: samples"),
        (["--limit", "2"], "other settings: data"),
        (["--require-think-end"], "other settings: reward_kwargs"),
        (["--out", "."], "something other than"),
        (["--dtype", "float32"], "does not apply"),
        (["--reward-kwargs", '{"timeout": 1}'], "unknown option"),
        (["--reward-kwargs", '{"right_at": "0.9"}'], "must be a number"),
        (["--temperature", "nan"], "between 0 and 2"),
    ],
)
def test_a_refusal_changes_no_file(capsys, flags, message):
    with chat_server(pupil()) as server:
        assert main(command(server)) == 0
        before = {file: file.read_bytes() for file in Path("eval").iterdir()}
        assert main(command(server, *flags)) == 2
    assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in Path("eval").iterdir()} == before


@pytest.mark.slow
def test_responses_are_not_held_in_memory(monkeypatch):
    monkeypatch.setattr(results, "_BATCH_CHARS", 200_000)
    with chat_server(lambda request: {"content": "word " * 20_000}) as server:
        assert main(command(server, "--out", "warm")) == 0
        tracemalloc.start()
        try:
            assert main(command(server, "--samples", "150", "--concurrency", "2")) == 0
            assert tracemalloc.get_traced_memory()[1] < Path("eval/journal.jsonl").stat().st_size / 5
        finally:
            tracemalloc.stop()


def test_prepare_picks_by_pass_rate_takes_traces_and_writes_conversations(capsys, rows):
    with chat_server(pupil()) as server:
        assert main(command(server, "--concurrency", "1")) == 0
    tiny.save_rows("more.parquet", [tiny.problem(number, target=None) for number in range(5)])

    def prepare(*flags):
        assert main(["prepare", "more.parquet", "--out", "out.parquet", *flags]) == 0
        return rows("out.parquet")

    for bounds, kept in (["--max-pass-rate", "0"], [0]), (["--min-pass-rate", ".25", "--max-pass-rate", ".5"], [1, 2]):
        assert [row["extra_info"]["index"] for row in prepare("--pass-rates", "eval", *bounds)] == kept
    assert "1  the prompt was not evaluated (sums 4)" in capsys.readouterr().out
    assert [len(row["target"] or []) for row in prepare("--traces-from", "eval", "--experts", "2")] == [0, 1, 2, 2, 0]
    conversations = prepare("--traces-from", "eval", "--for", "sft")
    assert [message["content"] for message in conversations[0]["messages"]] == [
        "1+1",
        "<think>\ntry 1\n</think>\n\n#### 2",
    ]
    assert (len(conversations), "2  no trace to train on" in capsys.readouterr().out) == (3, True)
