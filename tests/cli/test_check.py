import json
import subprocess
import sys
from pathlib import Path

import pytest

from verl_brorl.cli import main

pytestmark = pytest.mark.costly


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def row(problem="q", gold="4", without=None, **others):
    full = {
        "data_source": "x",
        "prompt": [{"role": "user", "content": problem}],
        "reward_model": {"ground_truth": gold},
        "target": [{"role": "assistant", "content": f"\\boxed{{{gold}}}"}],
    } | others
    return {name: value for name, value in full.items() if name != without}


def save(rows, name="train.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ([row(without="prompt")], "no column prompt"),
        ([row(without="data_source")], "no column data_source"),
        ([row(reward_model={"style": "rule"})], "no column reward_model.ground_truth"),
        ([row(), row(prompt="plain text")], "1 of 2 rows: prompt is not a list of messages"),
        ([row(), row(reward_model=None)], "1 of 2 rows: reward_model does not hold"),
        ([row(target=7)], "an expert trace must be text"),
        ([row("a"), row("b", "proof"), row("c", "see above")], "most golds are unusable"),
    ],
)
def test_fails_when_training_would_crash_or_learn_nothing(capsys, rows, message):
    assert main(["check", save(rows)]) == 1
    assert any(line.startswith("error") and message in line for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([row()] * 100, [], "99 of 100 rows are duplicate prompts"),
        ([row(), row(gold="5")], [], "1 duplicate prompt(s) have golds"),
        ([row(without="target")], [], "no experts"),
        ([row()], ["--expert-key", "teacher"], "the column teacher is missing"),
        ([row("a"), row("b", None)], [], "1 of 2 rows: the gold is missing (line 2"),
        ([row("a"), row("b", "\\div")], [], "1 of 2 rows: the gold cannot be parsed"),
        ([row("a"), row("b", target=["\\boxed{4}", "\\boxed{5}"])], [], "1 of 3 traces: the reward rejects it"),
        ([row()], ["--require-think-end"], "1 of 1 traces: the reward rejects it"),
    ],
)
def test_warns_of_the_rest(capsys, rows, flags, message):
    assert main(["check", save(rows), *flags]) == 0
    assert any(line.startswith("warning") and message in line for line in capsys.readouterr().out.splitlines())


def test_overlap_is_found_under_another_instruction(capsys):
    shared = "What is  2+2? Let's think step by step and output the final answer within \\boxed{}."
    validation = save([row(shared), row("other")], "val.jsonl")
    assert main(["check", save([row("What is 2+2?"), row("third")]), "--val", validation]) == 0
    assert "warning: overlap: 1 of the 2 prompts of val.jsonl" in capsys.readouterr().out


def test_the_sample_is_drawn_from_the_whole_file_and_is_declared(capsys):
    rows = [row(str(number), "4" if number < 50 else "\\div") for number in range(300)]
    assert main(["check", save(rows), "--sample", "30"]) == 1
    assert "a random 30 rows" in capsys.readouterr().out


def test_another_rewards_golds_can_be_left_unjudged(capsys):
    assert main(["check", save([row(gold={"tests": ["assert f(1)"]})]), "--no-verify"]) == 0
    assert "0 warning(s)" in capsys.readouterr().out


def test_a_files_text_cannot_drive_the_terminal(capsys):
    assert main(["check", save([{"\x1b[2J": 1}])]) == 1
    assert "the file has \\x1b[2J" in capsys.readouterr().out


def test_a_limit_without_a_model_is_refused(capsys):
    assert main(["check", save([row()]), "--max-response-length", "9"]) == 2
    assert "Add --model" in capsys.readouterr().err


def test_a_sound_file_passes_without_heavy_imports():
    code = (
        f"import sys; from verl_brorl.cli import main; main(['check', {save([row()])!r}]);"
        "print({'torch', 'transformers', 'verl'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.endswith("Passed: 0 error(s), 0 warning(s).\nset()\n")


def test_the_expert_key_may_name_a_field_as_in_training(capsys):
    rows = [row(str(n), without="target", extra_info={"answer": f"\\boxed{{{n}}}"}) for n in (4, 5)]
    assert main(["check", save(rows), "--expert-key", "extra_info.answer"]) == 0
    output = capsys.readouterr().out
    assert "2 with an expert trace" in output
    assert "1 of 2 traces: the reward rejects it" in output


def test_a_template_in_another_encoding_is_refused(capsys):
    Path("template.jinja").write_text("{{ messages }} é", encoding="cp1252")
    assert main(["check", save([row()]), "--model", "any", "--chat-template", "template.jinja"]) == 2
    assert "template.jinja is not UTF-8" in capsys.readouterr().err


def test_a_users_own_reward_judges_the_traces_and_its_faults_are_errors(capsys):
    Path("mine.py").write_text(
        "import time\n"
        "def score(solution_str, extra_info, **_): return extra_info['word'] in solution_str\n"
        "def needs_text(solution_str, **_): return len(solution_str.split()[0])\n"
        "def hangs(**_): time.sleep(99)\n"
    )
    file = save([row(word, "proof", target="a cat", extra_info={"word": word}) for word in ("cat", "dog", "a")])

    def check(function, *flags):
        scorers = json.dumps({"scorers": {"*": f"{Path.cwd()}/mine.py:{function}"}})
        return main(["check", file, "--reward-kwargs", scorers, *flags]), capsys.readouterr().out

    status, printed = check("score")
    assert (status, "1 of 3 traces: the reward rejects it" in printed, "rows: the gold" in printed) == (0, True, False)
    status, printed = check("needs_text")
    assert (status, printed.count("error: the reward failed: IndexError")) == (1, 1)
    status, printed = check("hangs", "--reward-timeout", "0.5")
    assert (status, printed.count("error: the reward took over 0.5 s")) == (1, 1)
