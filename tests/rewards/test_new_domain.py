"""A new reward domain is one `RewardSpec`, all of which stands in this file, and one entry in the table."""

import json
from pathlib import Path
from types import SimpleNamespace

import datasets
import pyarrow.parquet as pq
import pytest

from verl_brorl.cli import main
from verl_brorl.config.scoring import require_scorable_rows
from verl_brorl.errors import UsageError
from verl_brorl.rewards import compute_score
from verl_brorl.rewards.domains import DOMAINS
from verl_brorl.rewards.spec import RewardSpec, result
from verl_brorl.text.identity import gold_id, problem_id

pytestmark = pytest.mark.costly

ASK_FOR_WORD = "End in an exclamation of the word."


def word_in(gold):
    """A gold is `word=cat`, perhaps with a remark after a `#`."""
    return gold.removeprefix("word=").partition("#")[0]


def score(response, gold, extra_info, options):
    right = float(response.endswith(f" {word_in(gold)}!"))
    return result(right, right)


def require_dictionary(gold, options):
    if not Path("dictionary").exists():
        raise UsageError("there is no dictionary")


WORDS = RewardSpec(
    "words",
    ("word*",),
    score,
    gold_problem=lambda gold, thorough: None if word_in(gold).isalpha() else "no word",
    instruction=lambda prompt, solution: ASK_FOR_WORD,
    instructions=(ASK_FOR_WORD,),
    identifying_part=lambda gold: word_in(gold) if gold.startswith("word=") else None,
    claims=lambda gold: str(gold).startswith("word="),
    resembles=lambda gold: str(gold).startswith("word:"),
    conversion_hint="Write word=",
    has_answer=lambda response: response.endswith("!"),
    require_tools=require_dictionary,
)


@pytest.fixture(autouse=True)
def in_the_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dictionary").touch()
    DOMAINS.append(WORDS)
    yield
    DOMAINS.remove(WORDS)


def test_rows_reach_it_by_their_source_or_their_gold():
    rows = [("wordle", "cat"), ("gsm8k", "word=cat"), ("gsm8k", "cat")]
    assert [compute_score(source, "It is a cat!", gold)["acc"] for source, gold in rows] == [1, 1, 0]


def test_the_math_reward_refuses_its_golds():
    with pytest.raises(UsageError, match=r"words reward.*Write word="):
        compute_score("gsm8k", "It is a cat!", "word:cat")
    with pytest.raises(UsageError, match="words reward"):
        compute_score("gsm8k", "It is a cat!", "word=cat", scorers={"*": "math"})


def test_its_instruction_and_the_remark_in_its_gold_change_no_id():
    assert problem_id([{"role": "user", "content": f"Say it.\n\n{ASK_FOR_WORD}"}]) == problem_id("Say it.")
    assert gold_id("word=cat#1") == gold_id("word=cat#2") != gold_id("word=dog#1")


def test_a_launch_checks_its_golds_and_its_tools(recipe_with):
    def launch(gold):
        table = datasets.Dataset.from_list([{"data_source": "wordle", "reward_model": {"ground_truth": gold}}])
        require_scorable_rows(recipe_with("brorl"), [SimpleNamespace(dataframe=table)])

    launch("cat")
    with pytest.raises(UsageError, match=r"wordle.*no word"):
        launch("7")
    Path("dictionary").unlink()
    with pytest.raises(UsageError, match=r"wordle.*no dictionary"):
        launch("cat")


def test_prepare_converts_its_rows_and_check_passes_them(capsys):
    # The math reward would drop `proof` as a placeholder, and keep 7.
    records = [{"problem": "Say it.", "answer": answer, "solution": "It is proof!"} for answer in ("proof", "7")]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert main(["prepare", "in.jsonl", "--data-source", "wordle", "--out", "out.parquet"]) == 0
    (prepared,) = pq.read_table("out.parquet").to_pylist()
    assert (prepared["ability"], prepared["prompt"][0]["content"]) == ("words", f"Say it.\n\n{ASK_FOR_WORD}")
    assert main(["check", "out.parquet"]) == 0
    printed = capsys.readouterr().out
    assert "1 with an expert trace" in printed
    assert "0 error(s), 0 warning(s)" in printed
