"""Files as people save them give the same rows, or a message that names the cause."""

import gzip
import json

import pytest

from verl_brorl.errors import UsageError
from verl_brorl.files import reading
from verl_brorl.files.reading import ReadOptions

EXPECTED = [("Café, twice?", "025"), ("Line one\nline two", "0.50")]
CSV = 'problem,answer\n"Café, twice?",025\n"Line one\nline two",0.50\n'
SEMICOLONS = 'problem;answer\nCafé, twice?;025\n"Line one\nline two";0.50\n'
RECORDS = ['{"problem": "Café, twice?", "answer": "025"}', '{"problem": "Line one\\nline two", "answer": 0.50}']
JSONL = "\n".join(RECORDS) + "\n"

SAME_ROWS = {
    "clean.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old_mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "CASE.CSV": CSV.replace("problem,answer", " PROBLEM , Final Answer"),
    "empty_rows.csv": "\n,\n" + CSV.replace("025\n", "025\n\n,\n") + ",\n",
    "title.csv": "Problem set; week 3, with answers\nQuestion\n\n" + CSV,
    "empty_columns.csv": ',problem,answer,,\n0,"Café, twice?",025,,\n1,"Line one\nline two",0.50\n',
    "trailing.csv": CSV.replace("025", "025,").replace("0.50", "0.50,"),
    "joined.csv": CSV.replace("025\n", "025\nproblem,answer\n"),
    "guarded.csv": CSV.replace("025", '"=""025"""').replace("0.50", "'0.50"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "joined.jsonl": "".join(f"\ufeff{record}\n" for record in RECORDS),
    "mixed_keys.jsonl": JSONL.replace('"problem"', '"Question"', 1),
    "list.json": "\ufeff\n[" + ",\r\n".join(RECORDS) + "]",
    "list.jsonl": "[\n" + ",\n".join(RECORDS) + "\n]",
    "lines.json": JSONL,
    "joined.json": "[]" + "\n".join(f"[{record}]" for record in RECORDS) + "[ ]",
}


def problems_and_golds(rows):
    return [(row["prompt"][0]["content"], row["reward_model"]["ground_truth"]) for row in rows]


@pytest.mark.parametrize("name", SAME_ROWS)
def test_same_rows_however_saved(save, convert, name):
    rows, summary = convert(save(SAME_ROWS[name], name), instruction="")
    assert problems_and_golds(rows) == EXPECTED
    assert [row["extra_info"]["index"] for row in rows] == [0, 1]
    assert summary.dropped.total == 0


@pytest.mark.parametrize(
    ("text", "name"), [(CSV, "a.csv"), (JSONL, "a.jsonl"), (JSONL, "a.json")], ids=["csv", "jsonl", "json"]
)
@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_need_the_flag(save, convert, text, name, encoding):
    source = save(text.encode(encoding), name)
    with pytest.raises(UsageError, match="--encoding"):
        convert(source)
    rows, _ = convert(source, reading=ReadOptions(encoding=encoding), instruction="")
    assert problems_and_golds(rows) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "problem,answer\nok,1\nAdd 1, 2,3\n", "line 3 has 3 cells"),
        ("a.csv", "problem,answer,solution\nok,1,\nAdd 1, 2,3,\n", "line 3 has 4 cells"),
        ("a.csv", 'problem,answer\n"open,1\nnext,2\n', "line 2 is not valid CSV"),
        ("a.csv", "problem,answer,Answer\nq,1,2\n", "two columns named 'answer'"),
        ("a.csv", "problem,answer\n", "no rows"),
        ("a.csv", "aufgabe;wert\nq;1\n", "among: aufgabe, wert. Name it with --prompt-column"),
        ("a.csv", "problem,value\nq,1\n", "--gold-column"),
        ("a.csv", "problem,answer\nq,\"['1' '2']\"\n", "line 2: a cell holds a Python list"),
        ("a.jsonl", JSONL + '{"problem": "cut', "invalid in line 3"),
        ("a.jsonl", JSONL + '\n\n{"problem": "q", "answer": 1\n' + JSONL, "invalid in line 5"),
        ("a.jsonl", "17\n", "line 1 is not an object"),
        ("a.jsonl", [{"problem": "q", "answer": {"value": 1}}], "line 1: a gold must be text"),
        ("a.jsonl", '{"problem": "half an emoji \\ud83d", "answer": 1}', "half of a character"),
        ("a.json", "[" + RECORDS[0] + ", {", "invalid in row 2"),
        ("a.json", "[" + RECORDS[0], "ends early"),
        ("a.json", "[" + RECORDS[0] + RECORDS[1] + "]", "invalid in row 2 .a comma"),
        ("a.parquet", CSV, "damaged, or not in the format"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "damaged"),
        ("a.xlsx", "PK", "Save it as one of"),
    ],
)
def test_refusals_name_the_cause(save, convert, name, content, message):
    with pytest.raises(UsageError, match=message):
        convert(save(content, name))


def test_a_decimal_comma_is_not_guessed(save, convert):
    source = save("problem;answer\nhalf;0,5\nbig;1.234,5\npair;(1,2)\n", "a.csv")
    with pytest.raises(UsageError, match=r"line 2: .* 0,5 .*--gold-comma"):
        convert(source)
    for choice, golds in {"decimal": ["0.5", "1234.5", "(1,2)"], "keep": ["0,5", "1.234,5", "(1,2)"]}.items():
        assert [gold for _, gold in problems_and_golds(convert(source, gold_comma=choice)[0])] == golds


def test_a_record_over_the_limit_is_refused(save, convert, monkeypatch):
    monkeypatch.setattr(reading, "MAX_RECORD_CHARS", 48)
    with pytest.raises(UsageError, match=r"line 2 .* limit of 48 characters"):
        convert(save(JSONL))


def test_a_csv_cell_may_hold_a_long_trace(save, convert):
    trace = "step " * 40_000 + "\\boxed{1}"
    rows, _ = convert(save(f"problem,answer,solution\nq,1,{trace}\n", "a.csv"))
    assert rows[0]["target"][0]["content"] == trace


def test_an_option_that_cannot_apply_is_refused(save, convert):
    with pytest.raises(UsageError, match="--split applies only to hub"):
        convert(save(JSONL), reading=ReadOptions(split="test"))


def test_a_folder_is_read_like_a_hub_data_set(tmp_path, convert, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder = tmp_path / "sums"
    folder.mkdir()
    for split in "train", "test":
        (folder / f"{split}.csv").write_text(f"problem,answer\n{split},025\n")
    assert problems_and_golds(convert(str(folder), instruction="")[0]) == [("train", "025")]
    rows, _ = convert(str(folder), reading=ReadOptions(split="test"), instruction="")
    assert (problems_and_golds(rows), rows[0]["data_source"]) == ([("test", "025")], "sums")
    with pytest.raises(UsageError, match="--split: train, test"):
        convert(str(folder), reading=ReadOptions(split="dev"))


def test_json_records_are_read_across_reads_and_up_to_their_limit(save, convert, monkeypatch):
    source = save(json.dumps([{"problem": "[, " * size + "?", "answer": 0.25} for size in range(1, 30)]), "a.json")
    whole, _ = convert(source)
    monkeypatch.setattr(reading, "_READ_CHARS", 1)
    monkeypatch.setattr(reading, "MAX_RECORD_CHARS", 150)
    assert convert(source)[0] == whole
    assert len(whole) == 29
    monkeypatch.setattr(reading, "MAX_RECORD_CHARS", 100)
    with pytest.raises(UsageError, match="limit of 100 characters"):
        convert(source)
