import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from support import tiny
from verl_brorl.errors import UsageError
from verl_brorl.rollout.experts import Candidate, check_fit
from verl_brorl.text.cells import cell
from verl_brorl.text.chat_tokens import Context
from verl_brorl.text.traces import TraceEncoder, read_traces, without_repeated_think


def said(role, text, **more):
    return {"role": role, "content": text, **more}


@pytest.mark.parametrize(
    ("value", "traces"),
    [
        (None, []),
        (float("nan"), []),
        ([], []),
        ("a", ["a"]),
        (" \n", [""]),
        (said("assistant", "a"), ["a"]),
        (np.array([said("user", "q"), said("Assistant", "a")]), ["a"]),
        ([said("assistant", "a"), said("assistant", None), said("assistant", "b")], ["a", "", "b"]),
        ([said("assistant", "old"), said("user", "q")], []),
        (["a", None, "b"], ["a", "", "b"]),
        ([[said("assistant", "a")], [said("assistant", [{"type": "text", "text": "b"}])]], ["a", "b"]),
        ([said("assistant", "4", reasoning_content="hm")], ["<think>\nhm\n</think>\n\n4"]),
    ],
)
def test_read_traces(value, traces):
    assert read_traces(value) == traces


@pytest.mark.parametrize("ending", [[], [said("assistant", "call"), said("tool", "output")]])
def test_turns_that_repeat_the_prompt_are_no_part_of_the_trace(ending):
    prompt = [said("user", "q"), said("assistant", "old"), said("user", "again"), *ending]
    assert read_traces([*prompt, said("assistant", "a")], prompt) == ["a"]


@pytest.mark.parametrize("value", [7, b"a", [{"text": "a"}], [said("assistant", 7)]])
def test_other_cells_are_refused(value):
    with pytest.raises(UsageError):
        read_traces(value)


@pytest.mark.parametrize(
    ("prompt", "trace", "expected"),
    [
        ("A:<think>\n", "<think>\nx", "x"),
        ("A:<think>\n", " \n<think>x", "x"),
        ("A:<think>\n", "<think>\r\n\r\nx", "x"),
        ("A:<think>", "<think>\nx", "\nx"),
        ("A:<think>\n", "x<think>", "x<think>"),
        ("Use <think>. A:", "<think>\nx", "<think>\nx"),
    ],
)
def test_think_is_not_doubled(prompt, trace, expected):
    assert without_repeated_think(prompt, trace) == expected


@pytest.mark.parametrize(("stops", "end"), [(None, tiny.EOS), ([0, tiny.CHARACTERS.index(":") + 1], ":")])
def test_a_trace_ends_as_a_rollout_does(stops, end):
    """A base model's template may close turns with a token at which its servers do not stop."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m['content'] }}: {% endfor %}"
    encoder = TraceEncoder(tokenizer, GenerationConfig(eos_token_id=stops))
    for trace in ("12", "12" + end, "12" + tiny.EOS):
        assert tokenizer.decode(encoder.encode(tokenizer.encode("1+1?"), trace)) == "12" + end


def test_a_trace_gains_no_leading_space_under_sentencepiece():
    backend = Tokenizer(models.BPE({"</s>": 0, "▁": 1, "q": 2, "a": 3}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=tiny.TEMPLATE)
    assert tokenizer.encode("a") == [1, 3]
    assert TraceEncoder(tokenizer).encode(tokenizer.encode("q"), "a") == [3, 0]


@pytest.mark.parametrize(
    ("trace", "teacher", "kind"),
    [
        ("123", None, None),
        ("1234", None, "too_long"),  # the stop token counts
        ("1", np.array([-1.0, 0.0]), None),
        ("1", [-1.0], "bad_log_probs"),
        ("1", [0.5, 0.5], "bad_log_probs"),
        ("1", [-1.0, float("nan")], "bad_log_probs"),
        ("1", [None, -1.0], "bad_log_probs"),
    ],
)
def test_candidates(trace, teacher, kind):
    ids = TraceEncoder(tiny.make_tokenizer()).encode([1], trace)
    candidate = check_fit(Candidate(ids, [1] * len(ids)), teacher, 1, 4, Context())
    assert isinstance(candidate, Candidate) if kind is None else candidate.kind == kind


def test_a_key_may_name_a_field_of_a_column():
    row = {"extra_info": {"answer": "a"}, "x.y": "b", "target": None}
    assert [cell(row, key, "absent") for key in ("extra_info.answer", "x.y", "target", "extra_info.z", "target.z")] == [
        *("a", "b", None, "absent", "absent")
    ]
