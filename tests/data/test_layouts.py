"""Layouts whose question or answer is spread over several columns. The rows are made up."""

import csv
import io
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from verl_brorl.cli import main
from verl_brorl.errors import UsageError
from verl_brorl.rewards.math.reward import ASK_FOR_BOX
from verl_brorl.text.prompts import ASK_FOR_LETTER

FILES = Path(__file__).parents[1] / "cases" / "files"
PRIME = f"Which of these is prime?\n\nA. 21\nB. 27\nC. 29\nD. 33\n\n{ASK_FOR_LETTER}"
PRODUCT, SUMS = f"What is 6 times 7?\n\n{ASK_FOR_BOX}", ["42", "17", "26"]
STORY = f"A shelf holds 14 jars and 5 are taken.\n\nHow many jars are left?\n\n{ASK_FOR_BOX}"
CUBES = f"List the three-digit cubes below 300.\n\n{ASK_FOR_BOX}"
TAGS = "Reply with the result alone, between <answer> and </answer>."
# The first row's messages, the golds, and which rows have an expert.
EXPECTED = {
    "choices_index": ([PRIME], list("CAD"), [0, 0, 0]),
    "options_letter": ([PRIME], list("CAD"), [0, 0, 0]),
    "body_question": ([STORY], ["9.0", "26.0", "32.0"], [0, 0, 0]),
    "label_and_response": ([PRODUCT], SUMS, [1, 0, 0]),
    "label_gold": (["End with a line of the form Answer: \\boxed{$Answer}.\n\nWhat is 6 times 7?"], SUMS, [0, 0, 0]),
    "list_gold_three_digits": ([CUBES], ["125, 216", "(4,256)", "[90, 180]"], [1, 1, 1]),
    "sharegpt": (["Think, then answer.", PRODUCT], SUMS, [1, 1, 1]),
    "alpaca": ([PRODUCT], SUMS, [1, 1, 1]),
    "nested_keys_differ_in_case": (
        [f"Two cats meet three cats. How many are there?\n\n{ASK_FOR_BOX}"],
        ["5", "3"],
        [0, 0],
    ),
    "system_asks_for_tags": ([TAGS, "What is 6 times 7?"], ["42", "5"], [0, 0]),
    "options_as_one_key_objects": ([f"Which is prime?\n\nA. 4\nB. 7\nC. 9\n\n{ASK_FOR_LETTER}"], list("BA"), [0, 0]),
}


def as_table(rows, separator=",", header=str, nested=json.dumps, above=(), below=()):
    text = io.StringIO()
    cells = [[nested(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows]
    lines = [*above, list(map(header, rows[0])), cells[0], [], [""] * len(rows[0]), *cells[1:], *below]
    csv.writer(text, delimiter=separator).writerows(lines)
    return text.getvalue()


SAVED_AS = {
    "clean.jsonl": lambda rows: rows,
    "upper.jsonl": lambda rows: [{name.upper(): cell for name, cell in row.items()} for row in rows] + [{}],
    "list.json": lambda rows: json.dumps(rows, indent=2),
    "commas.csv": as_table,
    "semicolons.csv": lambda rows: "\ufeff" + as_table(rows, ";", str.title, above=[["Week 3"], []]),
    "tabs.tsv": lambda rows: as_table(rows, "\t", str.upper, below=[["Total", *["85"] * (len(rows[0]) - 1)]]),
    "pandas.csv": lambda rows: as_table(rows, nested=repr),
}


def texts(row):
    return [message["content"] for message in row["prompt"]]


def golds(rows):
    return [row["reward_model"]["ground_truth"] for row in rows]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", EXPECTED)
def test_each_file_gives_its_right_result_however_saved(save, convert, name, saved_as):
    source = [json.loads(line) for line in (FILES / f"{name}.jsonl").read_text().splitlines()]
    rows, summary = convert(save(SAVED_AS[saved_as](source), saved_as))
    assert (texts(rows[0]), golds(rows), [row["target"] is not None for row in rows]) == EXPECTED[name]
    assert summary.warnings.total == (3 if name in ("sharegpt", "alpaca") else 0)


OPTIONS = ["21", "27", "29", "33"]
CHOICES = {
    "arc": {"choices": {"text": OPTIONS, "label": list("ABCD")}, "answerKey": "C"},
    "arc with digits": {"choices": {"text": OPTIONS, "label": list("1234")}, "answerKey": "3"},
    "arc as published": {
        "question": {
            "stem": "Which of these is prime?",
            "choices": [{"text": text, "label": label} for label, text in zip("ABCD", OPTIONS, strict=True)],
        },
        "answerKey": "C",
    },
    "aqua": {"options": ["A)21", "B)27", "C)29", "D)33"], "rationale": "It has no divisor.", "correct": "C"},
    "sat": {"options": "A) 21 B) 27 C) 29 D) 33", "Answer": "C"},
    "mathqa": {"options": "a ) 21 , b ) 27 , c ) 29 , d ) 33", "correct": "c"},
    "agieval": {"passage": None, "options": ["(A)21", "(B)27", "(C)29", "(D)33"], "label": "C", "answer": None},
    "by letter": {"options": dict(zip("ABCD", OPTIONS, strict=True)), "answer": "(c)"},
    "a column each": dict(zip("ABCD", OPTIONS, strict=True)) | {"answer": "C"},
    "named columns": {f"option_{a}": text for a, text in zip("abcd", OPTIONS, strict=True)} | {"answer": "C"},
    "the option's text": {"choices": [21, 27, 29, 33], "answer": 29},
}


@pytest.mark.parametrize("layout", CHOICES)
def test_options_are_lettered_and_the_gold_is_a_letter(save, convert, layout):
    (row,), _ = convert(save([{"question": "Which of these is prime?"} | CHOICES[layout]]))
    assert (texts(row), golds([row])) == ([PRIME], ["C"])


def test_gpqas_options_are_shuffled_by_the_seed(save, convert):
    wrong = {f"Incorrect Answer {number}": f"wrong {number}" for number in (1, 2, 3)}
    source = save([{"Question": f"q{n}", "Correct Answer": "right\n", **wrong} for n in range(40)])
    first, again, other = (convert(source, seed=seed)[0] for seed in (0, 0, 1))
    assert all(f"\n{gold}. right\n" in texts(row)[0] for row, gold in zip(first, golds(first), strict=True))
    assert set(golds(first)) == set("ABCD")
    assert golds(first) == golds(again) != golds(other)


@pytest.mark.parametrize(
    ("options", "answers", "reading", "letters"),
    [
        (OPTIONS, [1, 4], "from-1", "AD"),
        (OPTIONS, [1, 2, 3] * 10, "from-1", "ABC" * 10),
        (["2", "3", "1", "0"], [2, 0], "text", "AD"),
        (["2", "3", "1", "0"], [2, 0], "from-0", "CA"),
    ],
)
def test_a_number_that_could_name_two_options_needs_the_flag(save, convert, options, answers, reading, letters):
    source = save([{"question": "q", "choices": options, "answer": answer} for answer in answers])
    with pytest.raises(UsageError, match="--choice-gold"):
        convert(source)
    assert golds(convert(source, choice_gold=reading)[0]) == list(letters)


def test_a_gold_outside_the_options_is_dropped_and_counted(save, convert):
    source = [{"question": "q", "options": OPTIONS, "answer": gold} for gold in ("E", "50", "CA")]
    rows, summary = convert(save([*source, {"question": "q", "A": "1", "B": "", "C": "3", "D": "4", "answer": "C"}]))
    assert (golds(rows), summary.dropped.counts) == (["A, C"], {"an option is empty, or the gold is none of them": 3})


def guessed(name):
    return [{"prompt": f"{n} + 0?", "response": f"\\boxed{{{n + n // 3}}}", name: n} for n in (1, 2, 3)]


STORIES = [{"text": f"Ann has {n} red apples.", "question": "How many has she?", "answer": n} for n in (4, 5)]
LEFT_OUT = [
    ("scenario", "--context-column", [{"question": "And 2?", "scenario": "Ann has some.", "answer": 4}]),
    ("text", "--context-column", STORIES),
    ("figure", "--context-column", [{"question": "Find x.", "figure": "A square of area 16", "answer": 4}]),
    ("candidates", "--choices-column", [{"question": "Which?", "candidates": OPTIONS, "answer": 2}]),
    ("picks", "--choices-column", [{"question": "Which?", "picks": OPTIONS, "answer": "C"}]),
    ("picks", "--choices-column", [{"question": "Which?", "picks": OPTIONS, "answer": 0}]),
    ("label", "--gold-column", [{"question": "2 + 2?", "answer": "5", "label": "4"}]),
    ("true_answer", "--gold-column", guessed("true_answer")),
    ("y", "--gold-column", guessed("y")),
]


@pytest.mark.parametrize(("column", "flag", "rows"), LEFT_OUT)
def test_a_column_that_could_matter_stops_it_until_a_flag_settles_it(save, tmp_path, capsys, column, flag, rows):
    command = ["prepare", save(rows), "--out", str(tmp_path / "out.parquet")]
    assert main(command) == 2
    assert f"{flag} {column}, or leave it out with --ignore-column {column}" in capsys.readouterr().err
    assert main([*command, flag, column]) == main([*command, "--ignore-column", column]) == 0


def test_columns_that_only_describe_a_row_do_not_stop_it(save, convert):
    notes = {"id": 7, "level": "Level 1", "tags": ["sums", "easy"], "label": "algebra", "answer_type": "integer"}
    notes |= {"image": None, "problem": "2 + 2?", "explanation": "Adding 2 and 2 makes 4."}
    assert golds(convert(save([{"prompt": "Say: 2 + 2?", "answer": "4"} | notes]))[0]) == ["4"]


@pytest.mark.parametrize("label", [True, 1, "algebra"])
def test_a_label_that_may_describe_the_response_is_not_taken_for_the_gold(save, convert, label):
    source = save([{"prompt": "q", "response": "\\boxed{4}", "label": label}] * 2)
    with pytest.raises(UsageError, match="--correct-column label"):
        convert(source)
    assert golds(convert(source, {"correct": "label"})[0]) == ["4", "4"]


def test_alpacas_input_follows_its_instruction(save, convert):
    (row,), _ = convert(save([{"instruction": "Add.", "input": "2, 2", "output": "\\boxed{4}"}]), instruction="")
    assert texts(row) == ["Add.\n\n2, 2"]


def test_several_sources_become_one_file(save, tmp_path, capsys):
    for folder in "aime", "amc":
        (tmp_path / folder).mkdir()
    dapo = {"prompt": [{"role": "user", "content": "q"}], "reward_model": {"ground_truth": "3"}}
    sources = [
        save([{"problem": "a", "answer": 1}, {"problem": "b", "answer": "proof"}], "aime/test.jsonl"),
        save("Question;Answer\nc;2\n", "amc/test.csv"),
        save([dapo | {"data_source": "dapo", "extra_info": {"index": "9a"}}]),
    ]
    assert main(["prepare", *sources, "--out", str(tmp_path / "out.parquet")]) == 0
    rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
    names = [(row["data_source"], row["extra_info"]["index"]) for row in rows]
    assert (names, golds(rows)) == ([("aime/test", "0"), ("amc/test", "2"), ("dapo", "9a")], ["1", "2", "3"])
    assert "aime/test.jsonl: line 2: proof" in capsys.readouterr().out


@pytest.mark.parametrize(("others", "status"), [(0, 1), (2, 0)])
def test_check_flags_a_letter_whose_prompt_has_no_options(save, capsys, others, status):
    prompts = ["A prime is which?", *[f"{n}: which?\n(A) 2 (B) 4 (C) 6" for n in range(others)]]
    base = {"data_source": "x", "reward_model": {"ground_truth": "A"}}
    assert main(["check", save([base | {"prompt": [{"role": "user", "content": p}]} for p in prompts])]) == status
    assert f"1 of {others + 1} rows: the gold is a letter, but the prompt lists no" in capsys.readouterr().out


@pytest.mark.parametrize("summed", ["", "3", '"1,234.5"', "45%"])
def test_a_problem_of_digits_alone_is_no_total_whatever_its_topic(convert, save, summed):
    table = f'operation,problem,answer\nsum,2 + 3,5\nmean,"4, 6, 8",6\ncount,4!/2,12\nTotal,{summed},23\n'
    rows, summary = convert(save(table, "topics.csv"))
    assert (golds(rows), summary.dropped.total) == (["5", "6", "12"], 1)


@pytest.mark.parametrize(
    "options",
    [
        [{"A": "4", "B": None}, {"A": None, "B": "7"}],  # as Parquet stores objects with one key each
        [{"a": 4}, {"b": 7}],
        [{"key": "A", "value": "4"}, {"key": "B", "value": "7"}],
        [{"text": "4"}, {"text": "7"}],
    ],
)
def test_options_may_be_objects(save, convert, options):
    (row,), _ = convert(save([{"question": "Which is prime?", "options": options, "answer": "B"}]))
    assert (texts(row), golds([row])) == ([f"Which is prime?\n\nA. 4\nB. 7\n\n{ASK_FOR_LETTER}"], ["B"])


def test_names_that_differ_in_case_stop_it_only_where_they_are_read(save, capsys):
    source = str(save([{"question": "1+1?", "answer": "2", "meta": {"n": "2", "N": "3"}, "note": "a", "Note": "b"}]))
    command = ["prepare", source, "--out", f"{source}.parquet"]
    assert (main(command), "named 'Note'" in capsys.readouterr().err) == (2, True)
    assert main([*command, "--ignore-column", "note"]) == 0
    assert main([*command, "--ignore-column", "note", "--gold-column", "meta.n"]) == 2
    assert "named 'meta.N'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "asks"),
    [
        ("Think in <think> </think>, and answer in <answer> </answer>.", True),
        ("Put it in \\boxed{your answer}.", True),
        ("End with $\\boxed{{ANSWER}}$.", True),
        ("Put the letter in \\boxed{X}.", True),
        ("Give the result within \\boxed.", True),
        ("Write the final number after ####.", True),
        ("End with '#### <number>'.", True),
        ("The last line must be 'Answer: $LETTER'.", True),
        ("End with Final Answer: <answer here>", True),
        ("What fills the box in 3 + \\boxed{4} = 7?", False),
        ("#### Problem 3", False),
        ("Answer: which of these is larger?", False),
        ("You are a helpful assistant. Answer briefly.", False),
    ],
)
def test_a_prompt_that_asks_for_a_form_that_the_reward_reads_gets_no_other_request(save, convert, text, asks):
    rows, _ = convert(save([{"system": text, "question": "1+1?", "answer": "2"}, {"question": text, "answer": "2"}]))
    assert [ASK_FOR_BOX in texts(row)[-1] for row in rows] == [not asks] * 2


@pytest.mark.parametrize(
    "gold",
    [
        json.loads((FILES / "assertions_after_newline.jsonl").read_text().splitlines()[0])["answer"],
        "import math\n\n# close enough\nassert(math.isclose(f(1), 2))",
        "\r\n    assert f(1) == 2",
        ["\nassert f(1) == 2"],
        "class T(unittest.TestCase):\n    def test_one(self):\n        self.assertEqual(f(1), 2)",
    ],
)
def test_assertions_never_become_a_math_gold(save, convert, gold):
    (row,), _ = convert(save([{"prompt": "Write f.", "answer": gold}]))
    assert (row["ability"], "Write a function named `" in texts(row)[0]) == ("code", True)


def test_an_image_within_a_conversation_is_not_dropped(save, convert):
    content = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "How many?"}]
    with pytest.raises(UsageError, match="holds an image"):
        convert(save([{"messages": [{"role": "user", "content": content}], "answer": "2"}]))
