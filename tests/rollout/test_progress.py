"""The lines of a running step and of a finished one, on a clock that the test sets."""

import logging
from types import SimpleNamespace

import pytest

from verl_brorl.rollout.generation import Generator
from verl_brorl.rollout.progress import Progress
from verl_brorl.rows import TRAIN, Group, Outcome, Row
from verl_brorl.training.driver.step_summary import StepSummary


@pytest.fixture(autouse=True)
def info_lines(caplog):
    caplog.set_level(logging.INFO)


class Watched:
    def __init__(self):
        self.now, self.tracker = 0.0, SimpleNamespace(generated_tokens=0, awaiting_reward=7)
        self.progress = Progress(self.tracker, ends_with_last_group=True, clock=lambda: self.now)

    def batch(self, *points):
        """Two groups of 500, of which one has 4 scored rollouts. A point has seconds and the rollouts by then."""
        rows = [Row("a", number, 0, 1, 1, 1, 2, 1, 0, 0, correct=number == 0) for number in range(4)]
        groups = [Group("a", TRAIN, 500, "", "", Outcome(rows), size=500), Group("b", TRAIN, 500, "", "", size=500)]
        started, tokens = self.now, self.tracker.generated_tokens
        self.progress.start()
        for seconds, count in points:
            self.now, self.tracker.generated_tokens = started + seconds, tokens + 100 * count
            groups[0].generated = groups[1].generated = count // 2
            self.progress.update("step 1", groups)


def test_progress_counts_rollouts_although_no_group_has_ended(caplog):
    Watched().batch((10, 400), (50, 850))
    (line,) = caplog.messages
    assert all(part in line for part in ("850 of 1,000", "1,700 tokens/s", "25% right", "7 wait", "at least 0:00:09"))


def test_the_time_left_follows_the_long_tail_of_the_batch_before(caplog):
    (run := Watched()).batch((90, 900), (300, 1000), (320, 1000))
    assert run.progress.wait_seconds() == pytest.approx({"stragglers": 200, "reward": 20})
    run.batch((180, 900))
    assert "about 0:07:00 left" in caplog.messages[-1]


def test_a_batch_at_a_steady_pace_waits_for_nothing():
    (run := Watched()).batch(*((seconds, 10 * seconds) for seconds in range(0, 101, 5)))
    assert run.progress.wait_seconds() == pytest.approx({"stragglers": 0, "reward": 0})


def test_a_step_ends_with_its_accuracy_its_stages_and_the_runs_time_left(capsys):
    summary, timings = StepSummary(last_step=10), {"step": 100, "gen": 60, "old_log_prob": 8, "ref": 7, "adv": 1}
    summary.add_step(1, {}, timings)
    summary.add_step(2, {"brorl/rollout/accuracy": 0.3125}, timings | {"testing": 100})
    assert not capsys.readouterr().out
    summary.show()
    summary.show()
    assert capsys.readouterr().out.splitlines() == [
        "step 1 of 10: 0:01:40 (rollouts 60%, log-probabilities 15%); about 0:15:00 left",
        "step 2 of 10: 31.2% right; 0:03:20 (rollouts 30%, log-probabilities 8%, validation 50%); about 0:20:00 left",
    ]


@pytest.mark.parametrize(
    ("wait", "flag"), [("stragglers", "brorl.mode=colocate_async"), ("reward", "reward.num_workers")]
)
def test_a_flag_is_named_once_after_three_long_waits_in_a_row(capsys, wait, flag):
    summary, advised = StepSummary(last_step=20), []
    for step, seconds in enumerate([40, 40, 20, 40, 40, 40, 40, 0, 40, 40, 40], 1):
        summary.add_step(step, {f"brorl/wait_s/{wait}": seconds}, {"step": 100})
        summary.show()
        advised += [step] * (flag in capsys.readouterr().out)
    assert advised == [6]


def test_only_a_tools_own_words_count_as_its_errors():
    words = ["Error executing tool 'add': no", "sum=3", "Unknown function 'mul'."]
    generator = SimpleNamespace(tokenizer=SimpleNamespace(decode=lambda ids: "".join(words[each] for each in ids)))
    outcome = Outcome()
    for seconds in (0.0, 2.5):
        output = SimpleNamespace(response_ids=[0, 0, 1, 2], response_mask=[1, 0, 0, 0])
        Generator._record_tool_stats(
            generator, SimpleNamespace(**vars(output), metrics=SimpleNamespace(tool_calls=seconds)), outcome
        )
    assert (outcome.tool_seconds, outcome.tool_errors) == ([2.5], 2)
