"""Sources whose tests, golds or rows are not where they usually are. The rows are made up and model-labelled."""

import json
from pathlib import Path

import pytest

from verl_brorl.errors import UsageError
from verl_brorl.rewards import compute_score
from verl_brorl.text.identity import without_instructions

FILES = Path(__file__).parents[1] / "cases" / "files"
SCRIPT, TWICE = "print(sum(map(int, input().split())))", "def twice(x):\n    return 2 * x"
ASSERTIONS = ["assert twice(2) == 4", "assert twice(-1) == -2"]
PAIRS = [{"input": "2 3\n", "output": "5\n"}, {"input": "1 1\n", "output": "2\n"}]


def golds(rows):
    return [row["reward_model"]["ground_truth"] for row in rows]


def asked(row):
    return row["prompt"][-1]["content"]


def acc(program, row):
    return compute_score("", f"```python\n{program}\n```", row["reward_model"]["ground_truth"])["acc"]


def in_verls_format(gold):
    return {"data_source": "x", "prompt": [{"role": "user", "content": "Q"}], "reward_model": {"ground_truth": gold}}


@pytest.mark.costly
@pytest.mark.parametrize(
    ("name", "program", "traces"),
    [
        ("assertions_as_gold_list", TWICE, [0, 0]),
        ("stdio_tests_as_gold_text", SCRIPT, [0, 0]),
        ("pytest_module", TWICE, [1]),
        ("tests_as_parallel_lists", SCRIPT, [0]),
    ],
)
def test_the_files_with_tests(bubblewrap, convert, name, program, traces):
    rows, _ = convert(str(FILES / f"{name}.jsonl"))
    assert [(row["ability"], len(row["target"] or ())) for row in rows] == [("code", count) for count in traces]
    assert (acc(program, rows[0]), acc(program.replace("2 * x", "4").replace(SCRIPT, "print(5)"), rows[0])) == (1, 0)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("source", "columns", "program", "said"),
    [
        ({"question": "Double.", "unit_tests": json.dumps(ASSERTIONS)}, {}, TWICE, "named `twice`"),
        ({"question": "Double.", "checks": "\n".join(ASSERTIONS)}, {"gold": "checks"}, TWICE, "named `twice`"),
        ({"task": "Add.", "test_cases": repr(PAIRS)}, {}, SCRIPT, "standard input"),
        (in_verls_format(ASSERTIONS), {}, TWICE, "Q"),
        (
            {
                "text": "Double.",
                "fn_name": "twice",
                "tests": [{"input": [n], "expected_output": 2 * n} for n in (1, 2)],
            },
            {},
            TWICE,
            "named `twice`",
        ),
    ],
)
def test_tests_are_known_by_what_a_cell_holds(bubblewrap, save, convert, source, columns, program, said):
    (row,), _ = convert(save([source]), columns)
    assert (acc(program, row), acc("twice = abs", row), said in asked(row)) == (1, 0, True)


def test_tests_that_cannot_be_run_are_named(save, convert):
    for gold, cause in [
        ('{"test_type": "shell"}', "a form that the code reward does not read"),
        ("def test_a(capsys):\n    assert f()", "capsys"),
        ([{"input": [[1]], "output": 1}], "do not name"),
    ]:
        with pytest.raises(UsageError, match=cause):
            convert(save([{"question": "Q", "answer": gold}]))


@pytest.mark.costly
def test_keys_are_text_where_the_question_says_so(bubblewrap, save, convert):
    tests = json.dumps({"fn_name": "f", "inputs": [[{"1": 0}], [{"2": 0}]], "outputs": [1, 2]})
    rows, _ = convert(save([{"question": text, "input_output": tests} for text in ("The keys are strings.", "Add.")]))
    assert [acc("f = sum", row) for row in rows] == [0, 1]


def checking(*lines):
    test = "def check(candidate):\n" + "".join(f"    assert {line}\n" for line in lines)
    return {"query": "Q", "prompt": "", "entry_point": "Solution().f", "test": test}


@pytest.mark.costly
def test_rows_that_one_constant_passes_are_dropped_and_counted(bubblewrap, save, convert):
    constant = [
        checking("candidate(n=1) == None", "candidate(n=2) == None"),
        checking("not candidate(1)", "not candidate(2)"),
        checking("abs(candidate(1) - 0.5) < 1e-6", "abs(candidate(2) - 0.5) < 1e-6"),
        {"question": "Q", "input_output": {"inputs": ["1", "2"], "outputs": ["NO\n", "NO"]}},
        {"question": "For 2 3 print 5.", "input_output": {"inputs": ["2 3\n"], "outputs": ["5\n"]}},
    ]
    source = save([*constant, checking("candidate(1) == 1", "not candidate(2)")])
    rows, summary = convert(source)
    assert (len(rows), summary.dropped.counts) == (1, {"one constant passes all its tests": 5})
    assert len(convert(source, verify=False)[0]) == 6


@pytest.mark.costly
def test_a_single_test_is_kept_with_a_warning_and_its_answer_is_not_shown(bubblewrap, convert):
    (row,), summary = convert(str(FILES / "one_constant_passes.jsonl"))
    assert (summary.dropped.total, summary.warnings.total, "square(5)" in asked(row)) == (1, 1, True)
    assert "25" not in asked(row)


def test_the_text_of_a_list_is_one_answer_in_verls_format_unless_a_flag_splits_it(convert):
    source = str(FILES / "list_is_the_answer_verl.jsonl")
    assert golds(convert(source)[0]) == ["['red', 'blue']"]
    assert golds(convert(source, gold_list="alternatives")[0]) == [["red", "blue"]]


def test_decimal_commas_stop_a_source_that_shows_no_other_reading(save, convert):
    def source(*answers):
        return save([{"question": "Q", "answer": answer} for answer in answers])

    for doubtful in str(FILES / "decimal_commas.tsv"), source("3", "0,75"):
        with pytest.raises(UsageError, match="--gold-comma decimal"):
            convert(doubtful)
    assert golds(convert(str(FILES / "decimal_commas.tsv"), gold_comma="decimal")[0]) == ["1250.5", "0.75", "2.5"]
    kept = ("0,75", "1.5"), ("2,5",), ("1,250",)
    assert [convert(source(*answers))[1].warnings.total for answers in kept] == [1, 1, 0]


def test_a_unit_goes_into_the_question(save, convert):
    rows, _ = convert(str(FILES / "unit_in_its_own_column.jsonl"))
    assert ("units of kJ." in asked(rows[0]), "units of $10^8$ m." in asked(rows[1])) == (True, True)
    source = save([{"question": "Q", "answer": "1", "Unit": "Newtons"}])
    with pytest.raises(UsageError, match="--context-column unit"):
        convert(source)
    assert "units of Newtons." in asked(convert(source, {"context": "unit"})[0][0])


def test_several_right_options_are_all_asked_for(save, convert):
    rows, _ = convert(str(FILES / "several_letters_right.jsonl"))
    rows += convert(save([{"question": "Q", "options": list("wxyz"), "answer": "B and D"}]))[0]
    assert golds(rows) == ["A, C", "A, B", "B, D"]
    assert all("all right options" in asked(row) and "boxed" not in without_instructions(asked(row)) for row in rows)


def test_a_worked_solution_gives_its_answer_or_is_dropped(save, convert):
    assert golds(convert(str(FILES / "solution_ends_in_A_line.jsonl"))[0]) == ["24", "5"]
    work = "Four crates hold 4 * 6 = <<4*6=24>>24 jars."
    answers = f"{work} The answer is 24.", f"{work}\r\nResult: 24\r\n", work, "B: 1\nA: 2"
    rows, summary = convert(save([{"question": "Q", "answer": answer} for answer in answers]))
    assert golds(rows) == ["24", "24", "B: 1\nA: 2"]
    assert summary.dropped.counts == {"the gold is a worked solution that marks no final answer": 1}


def test_golds_that_describe_a_check_need_a_scorer_of_ones_own(save, convert):
    source = FILES / "constraints_as_gold.jsonl"
    given = [json.loads(line) for line in source.read_text().splitlines()]
    for row in given:
        with pytest.raises(UsageError, match="a scorer of your own"):
            convert(save([row]))
    rows, _ = convert(str(source), verify=False)
    assert [(asked(row), *golds([row])) for row in rows] == [
        (row["messages"][0]["content"], row["ground_truth"]) for row in given
    ]
    assert convert(save([{"question": "Count the words of 'rain'.", "answer": "{'rain': 1}"}]))[0]


def test_rows_are_found_inside_one_object(save, convert):
    assert golds(convert(str(FILES / "rows_under_examples.json"), {"gold": "target"})[0]) == ["7", "4"]
    rows = [{"question": "Q", "answer": "7"}, {"question": "R", "answer": "4"}]
    for whole in {"data": {"rows": rows}, "authors": [{"name": "A"}]}, dict(zip("ab", rows, strict=True)):
        assert golds(convert(save([whole]))[0]) == ["7", "4"]
    with pytest.raises(UsageError, match="several lists of rows: train, test"):
        convert(save([{"train": rows, "test": rows}]))


def test_the_reward_gets_the_question_of_a_math_row_and_judges_traces_with_it(save, convert):
    question, traces = "Compute $417^2-383^2$.", ["\\boxed{417^2-383^2}", "\\boxed{27200}"]
    (row,), _ = convert(save([{"question": question, "answer": "27200", "generations": traces}]))
    assert (row["extra_info"]["question"], row["target"][0]["content"]) == (question, traces[1])
