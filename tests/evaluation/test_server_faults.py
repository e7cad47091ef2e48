"""What real servers and users' scorers do that could spoil a score, or strand an evaluation."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from support import tiny
from support.chat_server import chat_server
from verl_brorl.cli import main
from verl_brorl.evaluation import server_sampler
from verl_brorl.run_log import read_history

pytestmark = pytest.mark.costly

RELEASED = Path(__file__).parent / "released"


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(server_sampler, "_FIRST_WAIT_S", 0.001)


def number(request):
    return int(request["messages"][-1]["content"].partition("+")[0])


def right(request):
    return {"content": f"#### {(number(request) + 1) % 10}"}


def evaluate(server, *flags):
    return main(["evaluate", "pupil", "data.parquet", "--server", server.url, "--out", "eval", *flags])


def score():
    counts = read_history("eval").validations[0]
    return sum(count.correct for count in counts), sum(count.samples for count in counts)


def refusal(message, status=400, **fields):
    return status, {"error": {"message": message, **fields}}


def choice(**fields):
    return 200, {"choices": [{"finish_reason": "stop", "message": {"content": "#### 1"}} | fields]}


GARBLED = {
    "overloaded": {"content": "####", "finish_reason": "insufficient_system_resource"},
    "aborted": {"content": "####", "finish_reason": "abort"},
    "an unknown ending": {"content": "####", "finish_reason": "network_error"},
    "no content and no tokens": {"content": None, "usage": {"completion_tokens": 0}},
    "no content and no usage": {"content": "", "usage": None},
    "a number as content": {"content": 5},
    "an object as content": {"content": {"a": 1}},
    "an object as reasoning": {"content": "#### 1", "reasoning": {"a": 1}},
    "text as the count": {"content": "#### 1", "usage": {"completion_tokens": "many"}},
    "a count beyond Parquet": {"content": "#### 1", "usage": {"completion_tokens": 10**30}},
    "a proxy's page": (200, b"<html>Bad gateway</html>"),
    "cut JSON": (200, b'{"choices": [{"mess'),
    "no text": (200, b"\xff\xfe\x00"),
    "deep JSON": (200, b"[" * 100_000),
    "no choices": (200, {"choices": []}),
    "an error with status 200": (200, {"error": {"message": "upstream"}}),
    "a list": (200, []),
    "no message": choice(message=None),
    "a list as the ending": choice(finish_reason=["stop"]),
}


@pytest.mark.parametrize("fault", GARBLED.values(), ids=GARBLED)
def test_a_reply_without_an_answer_is_retried_then_failed_and_drawn_again(fault):
    def answer(request):
        return right(request) if number(request) else dict(fault) if isinstance(fault, dict) else fault

    with chat_server(answer) as server:
        assert (evaluate(server, "--retries", "2"), len(server.requests), score()) == (1, 3 + 3, (3, 3))
        server.answer = right
        assert (evaluate(server), score()) == (0, (4, 4))


@pytest.mark.parametrize("reply", [{"content": "##", "finish_reason": "content_filter"}, {"refusal": "I cannot"}])
def test_a_score_with_withheld_samples_is_marked(reply, capsys):
    tiny.save_rows("data.parquet", [tiny.problem(n, "all" if n == 3 else "some") for n in range(4)])
    with chat_server(lambda request: dict(reply) if number(request) > 1 else right(request)) as server:
        assert (evaluate(server), len(server.requests), score()) == (1, 4, (2, 2))
    printed = re.sub(" +", " ", capsys.readouterr().out)
    assert "some * 2 2 100.00% 7 0 1" in printed
    assert "all * 0 0 - - - 1" in printed
    assert "some: 1 sample(s) are missing" in printed
    assert main(["report", "eval", "--csv", "scores.csv"]) == 0
    assert "100.00%*" in capsys.readouterr().out.replace(" ", "")


def test_other_spellings_of_a_sound_reply_count(rows):
    replies = [
        {"content": [{"type": "text", "text": "#### 1"}], "finish_reason": "eos"},
        {"content": "half of a character \ud83d\n#### 2", "finish_reason": None, "usage": None},
        {"content": "#### 3", "finish_reason": "MAX_TOKENS"},
        {"content": "", "usage": {"completion_tokens": 1}},  # it has ended its turn at once
    ]
    with chat_server(lambda request: replies[number(request)]) as server:
        assert (evaluate(server), score()) == (0, (3, 4))
    assert Counter(row["finish_reason"] for row in rows("eval/responses.parquet")) == {"stop": 3, "length": 1}


def test_a_finished_reply_that_is_all_reasoning_is_wrong_and_shown(capsys):
    replies = [
        {"content": None, "reasoning_content": "#### 1"},
        {"content": "\n", "reasoning": "#### 2"},
        {"content": "<think>#### 3</think>"},
        {"content": None, "reasoning": "#### 4", "finish_reason": "length"},
    ]
    with chat_server(lambda request: replies[number(request)]) as server:
        assert (evaluate(server), score()) == (0, (0, 4))
    assert re.search(r"sums: 3 .*reasoning parser", capsys.readouterr().out)


def test_the_verifiers_errors_are_marked(capsys, rows):
    data = [tiny.problem(n) for n in range(2)]
    data[0]["reward_model"]["ground_truth"] = ""
    tiny.save_rows("data.parquet", data)
    with chat_server(right) as server:
        assert (evaluate(server), score()) == (0, (1, 2))
    assert re.search(r"sums: 0 verifier time-out.* 1 error", capsys.readouterr().out)
    assert {row["row"]: row["verifier_error"] for row in rows("eval/responses.parquet")} == {0: True, 1: False}


CARD = {"id": "pupil", "root": "/models/step_100", "owned_by": "vllm", "max_model_len": 100, "created": 1}


def test_another_model_behind_the_name_is_refused(capsys):
    with chat_server(right, dict(CARD)) as server:
        assert evaluate(server) == 0
        server.pages["/v1/models"]["data"][0]["root"] = "/models/step_200"
        assert evaluate(server) == evaluate(server, "--same-model") == 2
    assert "These differ: root" in capsys.readouterr().err
    with chat_server(right, CARD | {"created": 2}) as moved:
        assert (evaluate(moved), moved.requests) == (0, [])


def test_new_weights_under_the_servers_path_and_sglangs_path_show(capsys):
    Path("served").mkdir()
    (weights := Path("served/model.safetensors")).write_text("old")
    with chat_server(right, CARD | {"root": "pupil", "owned_by": "sglang"}) as server:
        server.pages["/model_info"] = {"model_path": str(weights.parent.resolve())}
        assert evaluate(server) == 0
        weights.write_text("newer")
        assert evaluate(server) == 2
    assert "These differ: weights" in capsys.readouterr().err


def test_a_server_that_tells_nothing_is_bound_to_its_address(capsys):
    with chat_server(right) as server, chat_server(right) as other:
        assert (evaluate(server), evaluate(other)) == (0, 2)
        assert "another address" in capsys.readouterr().err
        assert evaluate(other, "--same-model") == evaluate(other) == 0


@pytest.mark.parametrize("finished", [True, False])
def test_replies_from_another_snapshot_are_refused(finished, capsys):
    with chat_server(lambda ask: right(ask) | {"model": "may"} if finished or number(ask) else 400) as server:
        assert evaluate(server) == (0 if finished else 1)
        server.answer = lambda request: right(request) | {"model": "june"}
        assert evaluate(server) == 2
    assert re.search(r"from june.*from may.*--same-model", capsys.readouterr().err)
    assert b"june" not in Path("eval/journal.jsonl").read_bytes()


def test_no_sample_is_drawn_from_a_server_that_was_not_up_to_be_asked(capsys):
    with chat_server(lambda request: right(request) if number(request) else 400, CARD) as server:
        assert evaluate(server) == 1
    assert evaluate(server) == 2
    assert "the server does not answer" in capsys.readouterr().err


def scorers(name="reward.py:score"):
    return "--reward-kwargs", json.dumps({"scorers": {"*": f"{Path.cwd()}/{name}"}})


def test_a_changed_scorer_or_its_helper_or_extra_info_scores_the_same_samples_again():
    Path("reward.py").write_text(
        "import sys, os\nsys.path.append(os.path.dirname(__file__))\n"
        "def score(extra_info, **_):\n    from helpers.rule import LIMIT\n    return extra_info['level'] < LIMIT\n"
    )
    Path("helpers").mkdir()

    def run(limit, levels):
        Path("helpers/rule.py").write_text(f"LIMIT = {limit}")
        data = [tiny.problem(n) | {"extra_info": {"index": n, "level": level}} for n, level in enumerate(levels)]
        tiny.save_rows("data.parquet", data)
        assert evaluate(server, *scorers()) == 0
        return score(), len(Path("eval/journal.jsonl").read_bytes().splitlines())

    with chat_server(right) as server:
        assert run("1", range(4)) == run("1", range(4)) == ((1, 4), 4)
        assert run("1 + 2", range(4)) == ((3, 4), 8)
    assert run("1 + 2", [0, 0, 0, 0]) == ((4, 4), 12)  # with the server gone
    assert len(server.requests) == 4


@pytest.mark.parametrize("fault", ["re.match('(a+)+b', 'a' * 99)", "os._exit(1)", "sys.exit()"])
def test_a_scorer_that_hangs_or_dies_costs_one_verdict_and_the_sample_is_kept(fault, capsys):
    source = (
        "import os, re, sys\ndef score(ground_truth, **_):\n    if ground_truth == '2':\n        {}\n    return 1\n"
    )
    Path("reward.py").write_text(source.format(fault))
    with chat_server(right) as server:
        assert (evaluate(server, *scorers(), "--reward-timeout", "2"), score()) == (1, (3, 3))
        assert ("the reward took over 2 s" in capsys.readouterr().out) == fault.startswith("re.")
        Path("reward.py").write_text(source.format("return 0.0"))
        assert (evaluate(server, *scorers()), score(), len(server.requests)) == (0, (3, 4), 4)


@pytest.mark.parametrize("failing", [range(20), range(10, 30), range(0, 40, 2)], ids=str)
def test_prompts_that_always_fail_strand_neither_a_run_nor_its_resume(failing):
    tiny.save_rows("data.parquet", [tiny.problem(n) for n in range(40)])
    with chat_server(lambda request: 403 if number(request) in failing else right(request)) as server:
        for _ in range(2):
            assert (evaluate(server, "--concurrency", "1"), score()) == (1, (20, 20))


def test_an_outage_stops_it_with_the_results_so_far_marked(capsys):
    tiny.save_rows("data.parquet", [tiny.problem(n) for n in range(200)])
    with chat_server(lambda request: right(request) if len(server.requests) <= 5 else 500) as server:
        assert (evaluate(server, "--concurrency", "1", "--retries", "0"), score()) == (2, (5, 5))
    assert len(server.requests) == 5 + 16 + 4
    assert main(["report", "eval"]) == 0
    assert "195" in capsys.readouterr().out


def test_a_rate_limit_is_waited_out_but_not_a_spent_quota(capsys):
    with chat_server(lambda request: 429 if len(server.requests) < 40 else right(request)) as server:
        assert (evaluate(server, "--retries", "0"), score()) == (0, (4, 4))
        server.answer = lambda request: refusal("pay", 429, code="insufficient_quota")
        assert evaluate(server, "--out", "other") == 2
    assert "quota is used up" in capsys.readouterr().err


@pytest.mark.parametrize("card", [CARD, None], ids=["its card tells", "its error tells"])
def test_max_tokens_is_fitted_to_the_servers_context(card):
    def answer(request):
        if (prompt := 40 * number(request)) + request["max_tokens"] > 100:
            return refusal("'max_tokens' or 'max_completion_tokens' is too large. Its maximum context length is 100")
        return right(request) | {"usage": {"prompt_tokens": prompt, "completion_tokens": 1}}

    with chat_server(answer, card) as server:
        assert (evaluate(server, "--concurrency", "1"), score()) == (1, (3, 3))
    assert [each["max_tokens"] for each in server.requests] == [8192, 1, 100, 8192, 1, 60, 8192, 1, 20, 8192, 1]


def test_sampling_is_neutral_where_the_server_takes_that_and_is_logged():
    with chat_server(right) as server:
        assert evaluate(server) == evaluate(server, "--top-k", "20", "--out", "other") == 0
    sent = {(each["top_k"], each["min_p"], each["repetition_penalty"]) for each in server.requests}
    assert sent == {(-1, 0, 1), (20, 0, 1)}
    logged = json.loads(Path("eval/brorl_run.jsonl").read_text().splitlines()[-1])["sampling"]
    assert logged == {"temperature": 0.6, "top_p": 1, "top_k": -1, "max_tokens": 8192}


def reasoning_model(request):
    """With the messages of OpenAI's API."""
    for name in request.keys() & {"top_k", "min_p", "repetition_penalty"}:
        return refusal(f"Unknown parameter: '{name}'.")
    if "max_tokens" in request:
        return refusal(
            "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        )
    if "top_p" in request:
        return refusal("Unsupported parameter: 'top_p' is not supported with this model.")
    if request["temperature"] != 1:
        return refusal("Unsupported value: 'temperature' does not support 0.6 with this model.")
    return right(request)


def test_openais_reasoning_models_get_the_fields_that_they_take(capsys):
    with chat_server(reasoning_model) as server:
        assert evaluate(server) == 2
        assert "Pass --temperature 1" in capsys.readouterr().err
        server.requests.clear()
        assert (evaluate(server, "--temperature", "1", "--concurrency", "1"), score()) == (0, (4, 4))
        assert (len(server.requests), server.requests[-1]["max_completion_tokens"]) == (5 + 4, 8192)
        assert evaluate(server, "--temperature", "1", "--top-k", "5", "--out", "other") == 2
    assert "top_k" in capsys.readouterr().err


def test_extras_go_if_a_server_refuses_them_silently_but_not_for_one_bad_prompt():
    with chat_server(lambda request: 422 if "min_p" in request else right(request)) as server:
        assert (evaluate(server, "--samples", "8"), score()) == (0, (32, 32))
    with chat_server(lambda request: right(request) if number(request) else refusal(f"bad: {request}")) as server:
        assert evaluate(server, "--out", "other", "--concurrency", "1") == 1
    assert all("min_p" in request for request in server.requests[-3:])


@pytest.mark.parametrize(
    "change",
    [
        {"agent_name": "tool_agent"},
        {"agent_name": "my_agent"},
        {"extra_info": {"tools_kwargs": {"add": {"create_kwargs": {"n": 1}}}}},
        {"tools": '[{"name": "add"}]'},
        {"prompt": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]},
    ],
)
def test_rows_that_need_the_trainer_are_refused_with_its_command(change, capsys):
    tiny.save_rows("data.parquet", [tiny.problem(0) | change])
    with chat_server(right) as server:
        assert (evaluate(server), server.requests) == (2, [])
    assert re.search(r"main_ppo .*'data.val_files=\[\"data.parquet\"\]' .*val_only=true", capsys.readouterr().err)


def test_a_plain_row_beside_a_tool_agents_is_sampled():
    row = tiny.problem(0) | {"agent_name": "single_turn_agent", "extra_info": {"tools_kwargs": {"add": {"n": 1}}}}
    tiny.save_rows("data.parquet", [row, tiny.problem(1) | {"agent_name": None, "extra_info": {}}])
    with chat_server(right) as server:
        assert (evaluate(server), score()) == (0, (2, 2))


def test_a_folder_of_an_earlier_release_is_read_healed_and_scored_again(rows, capsys):
    """Its server had filtered prompt 0, and sent nothing for prompt 1. See the README beside it."""
    shutil.copytree(RELEASED / "eval", "eval")
    picking = ["prepare", "data.parquet", "--pass-rates", "eval", "--max-pass-rate", "0", "--out", "out.parquet"]
    assert (main(picking), [row["extra_info"]["index"] for row in rows("out.parquet")]) == (0, [0, 1])
    with chat_server(right) as server:
        assert (evaluate(server), score()) == (0, (4, 4))
    assert sorted(map(number, server.requests)) == [0, 1]
    assert main(["report", str(RELEASED / "eval"), "eval", "--details"]) == 0
    assert re.search(r"sums\W+pass@1 +4 +50.0% +100.0%", capsys.readouterr().out)
