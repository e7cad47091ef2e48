"""The checks with a tokenizer, and loading through verl."""

import json
from pathlib import Path

import pytest

from verl_brorl.check.tokens import think_disagreement
from verl_brorl.check.verdict import CheckOptions, check
from verl_brorl.errors import UsageError
from verl_brorl.text.chat_tokens import ModelOptions


def row(prompt, trace):
    messages = [{"role": "user", "content": prompt}]
    return {"data_source": "x", "prompt": messages, "reward_model": {"ground_truth": "4"}, "target": trace}


def test_limits_are_exact(save, tiny_model):
    # The prompt has 5 + 1 + 1 + 10 tokens, and the response 9 and the stop token.
    file = save([row("q", "\\boxed{4}"), row("qq", "\\boxed{4}."), row("r", "\\boxed{5}")])
    findings = check(file, CheckOptions(model=ModelOptions(tiny_model, 17, 10)))
    assert findings.errors == []
    assert findings.warnings == [
        "1 of 3 rows: the prompt is over 17 tokens (line 2)",
        "1 of 3 traces: over 10 tokens, so training will skip it (line 2)",
        "1 of 3 traces: the reward rejects it, so training will skip it (line 3)",
    ]
    assert findings.example["response, 10 tokens"] == "\\boxed{4}<|end|>"
    assert "3 of 3 rows" in check(file, CheckOptions(model=ModelOptions(tiny_model, 16))).errors[0]


@pytest.mark.parametrize(
    ("positions", "max_model_len", "setting"),
    [(27, None, "the model's max_position_embeddings=27"), (99, 27, "actor_rollout_ref.rollout.max_model_len=27")],
)
def test_the_context_is_exact(save, tiny_model, positions, max_model_len, setting):
    Path(tiny_model, "config.json").write_text(
        json.dumps({"model_type": "llama", "max_position_embeddings": positions})
    )
    file = save([row("q", "\\boxed{4}"), row("qq", "\\boxed{4}"), row("q" * 11, None)])
    findings = check(file, CheckOptions(model=ModelOptions(tiny_model), max_model_len=max_model_len))
    assert findings.warnings == [
        f"1 of 3 rows: the prompt leaves no room within {setting} (line 3)",
        f"1 of 2 traces: with its prompt it is over {setting}, so training will skip it (line 2)",
    ]
    file = save([row("q", "\\boxed{4}")])
    findings = check(file, CheckOptions(model=ModelOptions(tiny_model), max_model_len=max_model_len))
    assert (findings.errors, findings.warnings) == ([], [])
    assert f"{setting} ends a response to the longest prompt at 10 tokens" in findings.notes
    assert "verl refuses" in check(file, CheckOptions(model=ModelOptions(tiny_model), max_model_len=100)).errors[0]


def test_a_template_that_opens_the_thinking(save, tiny_model):
    file = save([row("q", "<think>\nhm</think>\\boxed{4}"), row("r", "\\boxed{4}")])
    findings = check(file, CheckOptions(model=ModelOptions(tiny_model, template_kwargs={"opening": "<think>\n"})))
    assert findings.warnings == [
        "1 of 2 traces: the template opens <think>, but the trace never closes it, so training will skip it (line 2)"
    ]
    assert findings.example["response, 20 tokens"] == "hm</think>\\boxed{4}<|end|>"


def test_an_unusable_template_is_refused(save, tiny_model):
    with pytest.raises(UsageError, match="cannot use the tokenizer"):
        check(save([row("q", None)]), CheckOptions(model=ModelOptions(tiny_model, chat_template="{% if")))


@pytest.mark.parametrize(
    ("prompt", "trace", "words"),
    [
        ("a:", "<think>x</think>y", None),
        ("a:", "y", None),
        ("a:<think>\n", "x</think>y", None),
        ("a:<think>\n", "Sure. <think>x</think>y", "opens it again"),
        ("a:", "x</think>y", "neither"),
        ("a:<think>\n\n</think>\n\n", "<think>x</think>y", "has closed"),
    ],
)
def test_think_disagreement(prompt, trace, words):
    disagreement = think_disagreement(prompt, trace)
    assert disagreement is None if words is None else words in disagreement


def test_verl_loads_what_prepare_writes(save, convert, tiny_model, tmp_path, monkeypatch):
    import datasets
    from omegaconf import OmegaConf
    from verl.utils.dataset.rl_dataset import RLHFDataset
    from verl.utils.tokenizer import hf_tokenizer

    from verl_brorl.text.traces import read_traces

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    convert(save([{"problem": "a", "answer": "1"}]))
    without_experts = (tmp_path / "out.parquet").rename(tmp_path / "plain.parquet")
    convert(save([{"problem": "b", "answer": "1"}, {"question": "c", "answer": "Two and two.\n#### 04"}]))
    files = [str(without_experts), str(tmp_path / "out.parquet")]
    dataset = RLHFDataset(files, hf_tokenizer(tiny_model), OmegaConf.create({"filter_overlong_prompts_workers": None}))
    assert [(row["index"], read_traces(row["target"])) for row in dataset] == [
        (0, []),
        (0, []),
        (1, ["Two and two.\n#### 04"]),
    ]
    assert dataset[2]["reward_model"]["ground_truth"] == "04"
    assert dataset[2]["raw_prompt"][0]["content"].startswith("c\n\n")
