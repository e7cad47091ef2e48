"""One identity for a problem: in `prepare`, `check`, `evaluate`, training and the logs of earlier releases."""

import io
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from support.chat_server import chat_server
from verl_brorl.analysis.loading import load_runs
from verl_brorl.analysis.scores import pair_up
from verl_brorl.cli import main
from verl_brorl.files.migrations import prompt_hash
from verl_brorl.rewards.code import ASK_FOR_CODE
from verl_brorl.rewards.gym.reward import ASK_FOR_TAGS, puzzle_gold
from verl_brorl.rewards.math.reward import ASK_FOR_BOX, ASK_FOR_HASHES
from verl_brorl.run_log import ProblemCount, RunLog, read_history
from verl_brorl.text.identity import ProblemIds, gold_id, possible_ids, problem_id
from verl_brorl.text.prompts import ASK_FOR_LETTER

RELEASED = Path(__file__).parent / "evaluation" / "released"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def png(colour):
    Image.new("RGB", (2, 2), colour).save(file := io.BytesIO(), "png")
    return {"bytes": file.getvalue(), "path": None}


def row(text, system=None, gold="1", **columns):
    prompt = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
    return {"data_source": "sums", "prompt": prompt, "reward_model": {"ground_truth": gold}} | columns


def save(rows, name="in.parquet"):
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), name)
    return name


def prepare(*flags):
    assert main(["prepare", "in.parquet", "--out", "out.parquet", *flags]) == 0
    return pq.read_table("out.parquet").to_pylist()


def tool(seed):
    return {"tools_kwargs": {"game": {"create_kwargs": {"seed": seed}}}}


DISTINCT = {
    "system": [row("What now?", "Add."), row("What now?", "Subtract."), row("What now?")],
    "image": [row("<image>How many?", images=[png(colour)]) for colour in ("red", "blue")],
    "order of images": [row("<image><image>", images=[png(a), png(b)]) for a, b in [("red", "blue"), ("blue", "red")]],
    "image_key": [row("<image>How many?", my_images=[name]) for name in ("a.png", "b.png")],
    "part of a video": [row("<video>Who?", videos=[{"video": "a.mp4", "video_start": start}]) for start in (0, 9)],
    "image in the message": [row([{"type": "image", "image": a}, {"type": "text", "text": "Who?"}]) for a in "ab"],
    "tool": [row("Play.", extra_info=tool(seed)) for seed in (1, 2)],
    "gold and prompt swapped": [row("12", gold="21"), row("21", gold="12")],
    "indentation": [row(f"for i in 1, 2:\n    n += i\n{indent}print(n)") for indent in ("", "    ")],
    "grid": [row(f"Sum row 1.\n{grid}") for grid in ("1 2 3\n4 5 6", "1 2\n3 4\n5 6")],
}


@pytest.mark.parametrize("rows", DISTINCT.values(), ids=DISTINCT)
def test_only_true_copies_are_duplicates(rows, capsys):
    save(rows + rows[:1])
    assert len(prepare("--drop-duplicates")) == len(rows)
    assert main(["check", "in.parquet"]) == 0
    assert f"({len(rows)} are distinct)" in capsys.readouterr().out


@pytest.mark.parametrize("instruction", [ASK_FOR_BOX, ASK_FOR_HASHES, ASK_FOR_LETTER, ASK_FOR_CODE, ASK_FOR_TAGS])
@pytest.mark.parametrize("text", ["What is\n1 + 1?", "Fix it.\r\nif a:\r\n    b \r\n"])
def test_spacing_and_our_instructions_do_not_count(text, instruction):
    plain = row(text.replace("\r", "").replace("is\n1", "is  1"))["prompt"]
    assert problem_id(row(f"{text}\n\n{instruction}")["prompt"]) == problem_id(plain)
    assert problem_id(row(text, system=instruction)["prompt"]) == problem_id(plain)


def puzzle(answer, index):
    return puzzle_gold("ab", {}, {"answer": answer, "metadata": {"source_index": index}})


def test_ids_are_those_that_earlier_runs_have_stored():
    # Written out, since a domain that rewords its instruction must go on ignoring the old one.
    instructions = [
        "Please reason step by step, and put your final answer within \\boxed{}.",
        'Please reason step by step, and put your final answer on the last line, after "####".',
        "Give your final program in one ```python code block at the end.",
        "Please reason step by step, and put only your final answer between <answer> and </answer>.",
    ]
    assert {problem_id(f"What is 1 + 1?\n\n{each}") for each in ["", *instructions]} == {"e265702b26f3ffa7"}
    assert (gold_id(puzzle("A#", 1)), gold_id("1/2")) == ("b08b296fae11cea2", "62fdcd9d30dd7b9a")


@pytest.mark.parametrize(
    ("golds", "problems"),
    [
        (["0.5", "1/2", "$\\dfrac{1}{2}$", " .50", "\\frac12"], 1),
        (["1,000", "1000", "1000.0", "\\boxed{1000}"], 1),
        (["(1, 2)", "\\left(1,2\\right)"], 1),
        (["apple", "pear", "\\text{pear}", "1 2", "12", "1,2", "1/0"], 6),
        ([puzzle("A#", 1), puzzle("A#", 2), puzzle("B#", 3)], 2),
    ],
)
def test_a_prompt_is_one_problem_for_each_gold_however_that_is_written(golds, problems, capsys):
    save([row("Guess.", gold=gold) for gold in [*golds, golds[0]]])
    main(["check", "in.parquet", "--sample", "1"])
    printed = capsys.readouterr().out
    assert (f"({problems} are distinct)" in printed, "have golds that differ" in printed) == (True, problems > 1)


def test_a_hidden_answer_keeps_its_row_its_pass_rate_and_its_traces_and_compares_with_an_earlier_log():
    save(rows := [row("Guess.", gold="1"), row("Guess.", gold="2"), row("Guess.", gold="1.0"), row("0+1")])
    assert len(prepare("--drop-duplicates")) == 3
    with chat_server(lambda request: {"content": "#### 1"}) as server:
        assert main(["evaluate", "m", "in.parquet", "--server", server.url, "--out", "eval", "--samples", "2"]) == 0
    assert [bool(each["target"]) for each in prepare("--traces-from", "eval")] == [True, False, True, True]
    counts = read_history("eval").validations[0]
    assert [(each.samples, each.correct) for each in counts] == [(4, 4), (2, 0), (2, 2)]
    assert [each.problem for each in counts[1:]] == ["651d9ca0a2d7f029:6fb531be3a2717d0", "83b432503af03ba6"]
    for name in problem_id, prompt_hash:  # as the earlier releases named a problem
        earlier = [ProblemCount("sums", name(each["prompt"]), 2, 1) for each in rows[2:]]
        RunLog(name.__name__, 0).record_validation(0, earlier)
        old, new = (run.history.validations[0] for run in load_runs([Path(name.__name__), Path("eval")], {}))
        assert [(each.samples, each.correct) for each in pair_up(old, new)["sums"].after] == [(6, 4), (2, 2)]
        assert pair_up(new, old)["sums"].unpaired == 0
    save(rows[1:2])  # alone in its file
    assert len(prepare("--pass-rates", "eval", "--max-pass-rate", "0")) == 1


def test_stored_ids_do_not_change():
    (logged,) = json.loads((RELEASED / "eval/brorl_run.jsonl").read_text().splitlines()[-1])["counts"].values()
    assert [prompt_hash(row(f"{n}+1")["prompt"]) for n in range(4)] == list(logged)
    ids = [problem_id(each["prompt"], each) for each in (row("0+1"), DISTINCT["system"][0], DISTINCT["image"][0])]
    assert ids == ["83b432503af03ba6", "8e98ceabf89b4ed3", "b2052e9d0857eef6"]


@pytest.mark.costly
@pytest.mark.parametrize("name", DISTINCT)
def test_training_gives_verls_rows_the_ids_of_the_file(name):
    from omegaconf import OmegaConf
    from verl.utils.dataset.rl_dataset import RLHFDataset

    from verl_brorl.config.settings import Settings
    from verl_brorl.rollout.groups import GroupTracker

    config = {"filter_overlong_prompts": False, "image_key": "my_images" if name == "image_key" else "images"}
    dataset = RLHFDataset(save(DISTINCT[name]), None, OmegaConf.create(config), processor=object())
    tracker = GroupTracker(Settings(), 1, 1, lambda jobs: None)
    tracker.open(dataset[n] | {"uid": str(n), "global_steps": 1} for n in range(len(dataset)))
    assert [group.problem for group in tracker.groups.values()] == [problem_id(r["prompt"], r) for r in DISTINCT[name]]


@pytest.mark.costly
def test_training_and_validation_tell_golds_apart_as_the_commands_do_and_open_no_image_for_it(monkeypatch):
    from omegaconf import OmegaConf
    from verl.utils.dataset.rl_dataset import RLHFDataset

    from verl_brorl.config.settings import Settings
    from verl_brorl.rollout.groups import GroupTracker

    rows = [row("<image>How many?", gold=colour, images=[png(colour)]) for colour in ("red", "blue")]
    rows += [row("Play.", gold=gold, extra_info=tool(seed)) for seed, gold in ((1, "1"), (2, "2"), (2, "3"))]
    config = OmegaConf.create({"filter_overlong_prompts": False})
    dataset, tracker = RLHFDataset(save(rows), None, config, processor=object()), GroupTracker(Settings(), 1, 1, len)
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        tracker.prompt_tracker.ids = tracker.validation_ids = ProblemIds.from_dataset(dataset)
    for validate in False, True:
        tracker.open(dataset[n] | {"uid": f"{validate}{n}", "global_steps": 1, "validate": validate} for n in range(5))
    expected = [possible_ids(each["prompt"], each)[number < 3] for number, each in enumerate(rows)]
    assert [group.problem for group in tracker.groups.values()] == expected * 2


def test_pass_rates_and_traces_go_to_the_problem_that_was_evaluated():
    def answer(request):
        return {"content": "#### 1" if request["messages"][0]["content"] == "Add." else "#### 9"}

    save(DISTINCT["system"])
    with chat_server(answer) as server:
        assert main(["evaluate", "m", "in.parquet", "--server", server.url, "--out", "eval", "--limit", "2"]) == 0
    for flags in [], ["--system", "For the student."]:
        kept = prepare("--pass-rates", "eval", "--max-pass-rate", "0", *flags)
        assert [each["extra_info"]["index"] for each in kept] == [1]
        assert [bool(each["target"]) for each in prepare("--traces-from", "eval", *flags)] == [True, False, False]
    assert set(pq.read_schema("out.parquet").names) == {"data_source", "prompt", "reward_model", "extra_info", "target"}


def test_an_earlier_releases_folder_that_confuses_problems_is_refused_until_it_is_rewritten(capsys):
    shutil.copytree(RELEASED / "two_systems", "eval")
    save([row("0+1", system, extra_info={"index": 0}) for system in "ab"])
    assert main(["prepare", "in.parquet", "--traces-from", "eval", "--out", "out.parquet"]) == 2
    assert "differ in their system message" in capsys.readouterr().err
    with chat_server(lambda request: 500) as server:
        assert (
            main(["evaluate", "pupil", "in.parquet", "--server", server.url, "--out", "eval"]),
            server.requests,
        ) == (0, [])
    assert [bool(each["target"]) for each in prepare("--traces-from", "eval")] == [True, False]


def test_a_question_leaks_under_any_system_message_unless_that_changes_its_answer(capsys):
    save([row(f"{n}?", system, gold=str(n)) for n in range(10) for system in ("Be brief.", "Be kind.")])
    trained = {each["prompt"][1]["content"] for each in prepare("--val-size", "5")}
    assert len(trained) == 5
    assert main(["check", "out.parquet", "--val", save([row(min(trained), gold=min(trained)[0])], "val.parquet")]) == 0
    assert "overlap: 1 of the 1" in capsys.readouterr().out
    save([row("Solve it.", f"{n}+0", gold=str(n)) for n in range(10)])
    assert len(prepare("--val-size", "3")) == 7


def test_a_log_that_began_under_an_earlier_release_reads_under_todays_ids():
    earlier = [ProblemCount("sums", name, 2, 1) for name in ("plain", "boxed", "games")]
    RunLog("run", 0).record_validation(0, earlier)
    log, hashes = RunLog("run", 0), [("plain", "sum"), ("boxed", "sum"), ("games", "game 1"), ("games", "game 2")]
    for step in 1, 2:
        log.record_validation(step, [ProblemCount("sums", "sum", 4, 4)], prompt_hashes=hashes)
    assert read_history("run").validations[0] == [ProblemCount("sums", "sum", 4, 2), earlier[2]]
    assert log.path.read_text().count("prompt_hashes") == 1


@pytest.mark.parametrize(
    "form",
    [
        str,
        lambda n: [str(n)],
        lambda n: [{"task": n}],
        lambda n: {"task": n},
        lambda n: [{"role": "user", "content": n}],
    ],
)
def test_a_prompt_that_is_no_chat_has_an_identity_too(form):
    assert problem_id(form(12)) == problem_id(form(12)) != problem_id(form(21))
