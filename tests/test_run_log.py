import json
import re
import tracemalloc

import numpy as np
import pytest

from verl_brorl.errors import UsageError
from verl_brorl.run_log import FILE_NAME, Gaps, ProblemCount, RunLog, Step, read_history

VERSION_1 = """\
{"version":1,"kind":"start","time":"2026-01-01T00:00:00+00:00","resumed_step":0}
{"version":1,"kind":"validation","time":"2026-01-01T00:00:09+00:00","step":0,"counts":{"aime":{"9f2c":[16,3]}}}
{"version":1,"kind":"step","time":"2026-01-01T00:01:00+00:00","step":1,"seconds":51.0,"generated_tokens":900,\
"rollouts":64,"accuracy":0.25}
"""


def train(folder, resumed_step, last_step, mark, **lineage):
    """One attempt that validates at its start and at every step. `mark` tells its records from other attempts'."""
    log = RunLog(folder, resumed_step, **lineage)
    log.record_validation(resumed_step, [ProblemCount("s", "p", 9, mark)])
    for step in range(resumed_step + 1, last_step + 1):
        log.record_step(step, seconds=1.0, generated_tokens=mark, rollouts=4, accuracy=0.5)
        log.record_validation(step, [ProblemCount("s", "p", 9, mark)])


def step_marks(folder):
    return {step: figures.generated_tokens for step, figures in read_history(folder).steps.items()}


def validation_marks(folder):
    return {step: counts[0].correct for step, counts in read_history(folder).validations.items()}


def test_the_log_follows_the_launch_that_saved_the_checkpoint(tmp_path):
    train(tmp_path, 0, 4, 1, launch="first")
    train(tmp_path, 1, 4, 2, launch="rewound", resumed_launch="first")
    train(tmp_path, 3, 4, 3, launch="back", resumed_launch="first")
    assert step_marks(tmp_path) == {1: 1, 2: 1, 3: 1, 4: 3}
    # Killed between saving step 3 and logging it, so that the log has no step 3 of those weights.
    train(tmp_path, 2, 2, 4, launch="killed", resumed_launch="rewound")
    RunLog(tmp_path, 3, launch="next", resumed_launch="killed")
    assert step_marks(tmp_path) == {1: 1, 2: 2}
    train(tmp_path, 2, 3, 5, launch="foreign", resumed_launch="elsewhere", parent=tmp_path / "other")
    assert step_marks(tmp_path) == {3: 5}


def test_reads_the_released_format(tmp_path):
    (tmp_path / "copy.jsonl").write_text(VERSION_1)
    history = read_history(tmp_path / "copy.jsonl")
    assert history.steps == {1: Step(51.0, 900, 64, 0.25)}
    assert history.validations == {0: [ProblemCount("aime", "9f2c", 16, 3)]}


def test_writes_the_released_format_from_numpy_values_and_repeated_problems(tmp_path):
    log = RunLog(tmp_path / "new" / "run", np.int64(0))
    log.record_validation(0, iter([ProblemCount("aime", "9f2c", np.int64(8), np.float32(c)) for c in (1, 2)]))
    log.record_step(1, seconds=np.float32(51), generated_tokens=np.int64(900), rollouts=64, accuracy=np.float32(0.25))

    def records(text):
        return [json.loads(line) | {"time": None} for line in text.splitlines()]

    assert records(log.path.read_text()) == records(VERSION_1)


def test_gaps_and_sampling_follow_the_validations_that_count(tmp_path):
    def sampling(temperature):
        return {"temperature": temperature, "top_p": 1, "top_k": -1, "max_tokens": 9}

    log = RunLog(tmp_path, 0)
    gaps = {"redone": Gaps(np.int64(1)), "found": Gaps(4), "lost": Gaps(4)}
    log.record_validation(0, [ProblemCount("redone", "p", 3, 1)], sampling=sampling(0), gaps=gaps)
    log.record_validation(0, [ProblemCount("kept", "p", 4, 1)], sampling=sampling(1), gaps={"kept": Gaps(0, 1, 2)})
    counts = [ProblemCount(source, "p", 4, 1) for source in ("redone", "found")]
    log.record_validation(0, counts, sampling=sampling(1), gaps={"lost": Gaps(2), "found": Gaps()})
    history = read_history(tmp_path)
    assert history.gaps == {0: {"kept": Gaps(0, 1, 2), "lost": Gaps(2)}}
    assert (history.sampling, history.superseded_records) == ({0: [sampling(1)]}, 1)


@pytest.mark.parametrize(
    "field",
    [
        '"trained_tokens":{"update":-1}',
        '"trained_tokens":7',
        '"groups":{"mixed":2}',
        '"groups":{"mixed":NaN}',
        '"gaps":{"aime":{"missing":0.5}}',
        '"sampling":{"top_k":"9"}',
        '"sampling":{"top_k":NaN}',
    ],
)
def test_refuses_damage_in_an_added_field(tmp_path, field):
    (tmp_path / FILE_NAME).write_text(VERSION_1.replace('"step":', f'{field},"step":'))
    with pytest.raises(UsageError, match=r"line [23]"):
        read_history(tmp_path)


def test_reads_a_count_that_was_logged_as_a_float_and_an_accuracy_of_nan(tmp_path):
    added = '"trained_tokens":{"update":7.0},"skipped":2.0,"accuracy":NaN'
    (tmp_path / FILE_NAME).write_text(VERSION_1.replace('"accuracy":0.25', added))
    step = read_history(tmp_path).steps[1]
    assert repr((step.trained_tokens, step.skipped, step.accuracy)) == "({'update': 7}, 2, None)"


def test_an_unknown_accuracy_is_null(tmp_path):
    RunLog(tmp_path, 0).record_step(1, seconds=1, generated_tokens=0, rollouts=0, accuracy=float("nan"))
    assert read_history(tmp_path).steps[1].accuracy is None


def test_a_resume_supersedes_later_steps_and_destroys_nothing(tmp_path):
    train(tmp_path, 0, 4, mark=1)
    before = (tmp_path / FILE_NAME).read_bytes()
    train(tmp_path, 2, 3, mark=2)
    assert (tmp_path / FILE_NAME).read_bytes().startswith(before)
    assert step_marks(tmp_path) == {1: 1, 2: 1, 3: 2}
    assert validation_marks(tmp_path) == {0: 1, 1: 1, 2: 2, 3: 2}
    assert read_history(tmp_path).superseded_records == 5
    assert read_history(tmp_path).resumed_at == [2]


def test_a_fresh_start_supersedes_the_first_validation_too(tmp_path):
    train(tmp_path, 0, 2, mark=1)
    RunLog(tmp_path, 0).record_step(1, seconds=1.0, generated_tokens=2, rollouts=4, accuracy=0.5)
    assert (step_marks(tmp_path), validation_marks(tmp_path)) == ({1: 2}, {})


@pytest.mark.parametrize("resumed_step", [0, 2, 4])
def test_a_launch_that_trains_nothing_supersedes_nothing(tmp_path, resumed_step):
    """As earlier releases logged `val_only`. It may still add what no validation of that step has."""
    train(tmp_path, 0, 4, mark=1)
    RunLog(tmp_path, resumed_step).record_validation(resumed_step, [ProblemCount(s, "p", 9, 7) for s in ("s", "new")])
    history = read_history(tmp_path)
    assert (list(history.steps), history.resumed_at) == ([1, 2, 3, 4], [])
    assert {count.source: count.correct for count in history.validations[resumed_step]} == {"s": 1, "new": 7}
    train(tmp_path, 4, 5, mark=3)
    assert step_marks(tmp_path) == {1: 1, 2: 1, 3: 1, 4: 1, 5: 3}


@pytest.mark.parametrize(("checkpoint", "is_marked"), [(4, True), (2, True), (2, False)])
def test_val_only_beside_a_running_trainer(tmp_path, checkpoint, is_marked):
    trainer = RunLog(tmp_path, 0)
    for step in range(1, 7):
        if step == 5:
            beside = RunLog(tmp_path, checkpoint, val_only=is_marked)
        trainer.record_validation(step, [ProblemCount("s", "p", 9, 1)])
        trainer.record_step(step, seconds=1.0, generated_tokens=1, rollouts=4, accuracy=0.5)
    beside.record_validation(checkpoint, [ProblemCount("s", "p", 9, 7)])
    assert step_marks(tmp_path) == validation_marks(tmp_path) == dict.fromkeys(range(1, 7), 1)


def test_a_resumed_run_validates_its_first_step_before_it_logs_it(tmp_path):
    train(tmp_path, 0, 2, mark=1)
    log = RunLog(tmp_path, 2)
    log.record_validation(3, [ProblemCount("s", "p", 9, 2)])
    log.record_step(3, seconds=1.0, generated_tokens=2, rollouts=4, accuracy=0.5)
    assert validation_marks(tmp_path) == {0: 1, 1: 1, 2: 1, 3: 2}


def test_a_folder_of_validations_alone_shows_them_all_and_a_runs_log_none_of_another_runs(tmp_path):
    for step in (4, 2):
        RunLog(tmp_path, step, parent=tmp_path / "run").record_validation(step, [ProblemCount("s", "p", 9, step)])
    assert validation_marks(tmp_path) == {2: 2, 4: 4}
    train(tmp_path, 0, 2, mark=1)
    RunLog(tmp_path, 2, parent=tmp_path / "run").record_validation(2, [ProblemCount("new", "p", 9, 7)])
    assert len(read_history(tmp_path).validations[2]) == 1


def test_a_false_start_does_not_hide_the_run_that_is_resumed_after_it(tmp_path):
    train(tmp_path, 0, 4, mark=1)
    train(tmp_path, 0, 1, mark=2)
    train(tmp_path, 4, 5, mark=3)
    assert step_marks(tmp_path) == {1: 1, 2: 1, 3: 1, 4: 1, 5: 3}


def test_resumes_from_a_checkpoint_whose_step_was_not_yet_logged(tmp_path):
    train(tmp_path, 0, 4, mark=1)
    train(tmp_path, 0, 2, mark=2)
    train(tmp_path, 3, 4, mark=3)
    assert step_marks(tmp_path) == {1: 2, 2: 2, 4: 3}


def test_a_kill_at_any_byte_loses_at_most_the_line_being_written(tmp_path):
    last_line = VERSION_1.rindex("{")
    for cut in range(last_line + 1, len(VERSION_1) - 1):
        (tmp_path / FILE_NAME).write_text(VERSION_1[:cut])
        assert read_history(tmp_path).torn_lines == [3]
        train(tmp_path, 1, 2, mark=2)
        assert read_history(tmp_path).torn_lines == [3]
        assert validation_marks(tmp_path) == {0: 3, 1: 2, 2: 2}
        assert read_history(tmp_path).resumed_at == [1]


def test_passes_over_new_fields_and_kinds(tmp_path):
    (tmp_path / FILE_NAME).write_text(VERSION_1.replace('"step":1', '"step":1,"new":0') + '{"version":1,"kind":"new"}')
    assert step_marks(tmp_path) == {1: 900}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1 + '{"version":2}', "line 4: format version 2 .* upgrade"),
        (VERSION_1.replace("[16,3]", "[2,3]"), "line 2: .*impossible"),
        ('{"question": "1+1"}\n', "line 1: not a run log"),
        ("PK\x03\x04", "not a run log"),
        ("", "not a run log"),
    ],
)
def test_refuses_what_it_cannot_read(tmp_path, text, message):
    (tmp_path / FILE_NAME).write_text(text)
    with pytest.raises(UsageError, match=message):
        read_history(tmp_path)


def test_a_folder_without_a_log_is_explained(tmp_path):
    with pytest.raises(UsageError, match="default_local_dir"):
        read_history(tmp_path)


@pytest.mark.parametrize(
    "value", ["Infinity", "-1", "1e300", "1" + "0" * 400, '"7"', "[]"], ids=lambda value: value[:9]
)
@pytest.mark.parametrize("name", ["resumed_step", "step", "seconds", "generated_tokens", "rollouts", "accuracy"])
def test_refuses_a_figure_that_no_run_has(tmp_path, name, value):
    (tmp_path / FILE_NAME).write_text(re.sub(rf'"{name}":[\d.]+', f'"{name}":{value}', VERSION_1))
    with pytest.raises(UsageError, match=rf"line \d: {name}: .*Correct or remove"):
        read_history(tmp_path)


def test_a_reward_may_be_negative_but_must_be_finite(tmp_path):
    log, figures = RunLog(tmp_path, 0), {"seconds": 1, "generated_tokens": 1, "rollouts": 1, "accuracy": 0}
    log.record_step(1, reward=np.float32(-0.5), reward_parts={"format": 0.25}, **figures)
    log.record_step(2, reward=float("nan"), **figures)
    steps = read_history(tmp_path).steps.values()
    assert [(step.reward, step.reward_parts) for step in steps] == [(-0.5, {"format": 0.25}), (None, None)]
    log.path.write_text(log.path.read_text().replace("0.25", "Infinity"))
    with pytest.raises(UsageError, match=r"line 2: reward_parts\.format: .*finite"):
        read_history(tmp_path)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ("[1000001,3]", "aime.9f2c.* 1000000"),
        ("[16.5,3]", "aime.9f2c.*integer"),
        ("[16,Infinity]", "aime.9f2c.*integer"),
        (f"[{'9' * 5000},3]", "not a run log's record"),
        ("[" * 40 + "]" * 40, "more than 32 levels deep"),
        ("[" * 100_000, "more than 32 levels deep"),
    ],
    ids=lambda text: text[:12],
)
def test_refuses_counts_past_the_limits(tmp_path, counts, message):
    (tmp_path / FILE_NAME).write_text(VERSION_1.replace("[16,3]", counts))
    with pytest.raises(UsageError, match=f"line 2: .*{message}"):
        read_history(tmp_path)


def test_memory_grows_with_the_log_and_not_with_resumes_times_steps(tmp_path):
    for step in range(1200):
        RunLog(tmp_path, step).record_step(step + 1, seconds=1, generated_tokens=1, rollouts=1, accuracy=None)
    tracemalloc.start()
    history = read_history(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (list(history.steps), history.resumed_at) == (list(range(1, 1201)), list(range(1, 1200)))
    assert peak < 20 * (tmp_path / FILE_NAME).stat().st_size
