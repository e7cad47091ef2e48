"""Skipping, own successes and prefixes, through the tracker of groups."""

import json
from itertools import count

import datasets
import numpy as np
import pytest
from omegaconf import OmegaConf

from verl_brorl.config.settings import Settings
from verl_brorl.errors import UsageError
from verl_brorl.files import records
from verl_brorl.files.visits import Visits
from verl_brorl.methods import CHOICES, PromptChoice, minibatches
from verl_brorl.methods.prompt_tracker import PromptTracker
from verl_brorl.record.successes import Success
from verl_brorl.record.table import PromptRecord, Status, make_visits
from verl_brorl.rollout import group_metrics
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.jobs import WorkerReport
from verl_brorl.rows import Outcome, TrainRow
from verl_brorl.run_log import RunLog, visit_columns
from verl_brorl.text.identity import problem_id
from verl_brorl.training.state.record import RecordFiles

PROMPT = {"raw_prompt": [{"role": "user", "content": "?"}], "global_steps": 1}
GROW, PREFIX = {"max_n": 64, "budget": 10}, {"key": "target", "when": "unsolved", "use": "prefix"}


def row(number, right, **fields):
    scores = dict.fromkeys(("score", "reward", "filter_value"), float(right))
    return TrainRow(fields.pop("uid", "a"), number, 0, 1, 9, 1, 2, 1, 0, 0, correct=right, **scores, **fields)


class OnePrompt:
    def __init__(self, **keys):
        self.jobs, self.steps = [], count(1)
        self.tracker = GroupTracker(Settings(**keys), 8, 1, self.jobs.extend)
        self.prompt_tracker = self.tracker.prompt_tracker

    def visit(self, *arguments, **options):
        return self.step([self.group(*arguments, **options)])[0]

    def retry(self, right):
        """The next step has the retry alone."""
        (prompt,) = self.tracker.growth.start_retries()
        return self.step([self.group(right, prompt=prompt)])[0]

    def group(self, right, after_prefix=0, trace=None, longest=1.0, prompt=PROMPT):
        """`right` are the numbers of the right rollouts. The answer comes after the share `longest` of the trace."""
        self.tracker.open([{"uid": (uid := prompt.get("uid", "a")), "target": trace} | prompt])
        while self.jobs:
            job = self.jobs.pop()
            self.tracker.record(
                WorkerReport([(uid, self._outcome(job, right, after_prefix, longest))]), lambda ended: None
            )
        return self.tracker.groups.pop(uid)

    def step(self, groups):
        self.report = group_metrics.report(groups, 8, with_experts=False, scored=True)
        self.tracker.growth.retries.clear()
        self.report.metrics |= self.tracker.growth.plan_retries(groups, 1)
        self.prompt_tracker.record_step(next(self.steps), groups, self.report)
        return groups

    def _outcome(self, job, right, after_prefix, longest):
        if (job.prefix_share or job.experts_only) and not (job.expert_cell or job.own_success):
            return Outcome()
        if job.prefix_share:
            rows = [row(n, place < after_prefix, is_later=True, prefix_len=4) for place, n in enumerate(job.rollouts)]
            return Outcome(rows, prefix_share=min(job.prefix_share, longest))
        if job.experts_only:
            return Outcome([row(job.rollouts[0], True, is_later=True, is_expert=True)])
        found = [(number, Success(str(number))) for number in job.rollouts if number in right]
        rows = [row(number, number in right, is_later=job.is_later) for number in job.rollouts]
        return Outcome(rows, success=found[0] if found else None)


def test_a_prompt_is_drawn_by_its_streak_and_never_retired():
    run, drawn = OnePrompt(revisit={"solved": 0.5, "unsolved": 0.8, "floor": 0.2}), []
    for right in [range(8)] * 3 + [[], [], [3], []]:
        run.visit(right)
        drawn.append(np.mean([run.prompt_tracker.should_sample(PROMPT) for _ in range(1500)]))
    assert drawn == pytest.approx([0.5, 0.25, 0.2, 0.8, 0.64, 1, 0.8], abs=0.04)
    run.visit([])
    assert run.report.metrics["brorl/sampling/skipped"] == round(1500 * (1 - drawn[-1]))


def test_a_users_choice_keeps_the_floor_and_its_state(monkeypatch):
    class Stubborn(PromptChoice):
        value = 0.0

        def chance(self, history, prompt):
            return self.value

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    monkeypatch.setitem(CHOICES, "stubborn", Stubborn)
    first, second = PromptTracker(Settings(choice="stubborn"), 1), PromptTracker(Settings(choice="stubborn"), 1)
    assert np.mean([first.should_sample(PROMPT) for _ in range(2000)]) == pytest.approx(0.05, abs=0.02)
    first.choice.value = 0.5
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [first.should_sample(PROMPT) for _ in range(50)] == [second.should_sample(PROMPT) for _ in range(50)]
    first.choice.value = float("nan")
    with pytest.raises(UsageError, match=r"brorl\.choice=stubborn.* nan.*0 to 1"):
        first.should_sample(PROMPT)


def test_a_rare_success_is_the_expert_of_a_later_failure_which_then_does_not_grow():
    run = OnePrompt(grow=GROW, expert={"own": True})
    assert (run.visit(range(3)).size, run.prompt_tracker.successes.by_problem) == (8, {})
    assert (run.visit([]).size, run.retry([15, 12]).size) == (8, 56)
    taught = run.visit([])
    assert (taught.history.visits, taught.history.last_success, run.tracker.growth.retries) == (2, 3, {})
    assert (taught.size, taught.own_success.text, taught.outcome.rows[-1].is_expert) == (9, "12", True)
    assert run.visit([5]).size == 8
    assert run.visit([]).own_success.text == "5"
    history = run.visit([]).history
    assert (history.last_success, history.streak) == (5, 0)  # an expert solves nothing, but its prompt is not skipped


def test_successes_are_kept_but_not_used_while_the_method_is_off():
    run = OnePrompt(grow=GROW)
    run.visit([])
    run.retry([12])
    assert (run.visit([]).size, run.report.metrics["brorl/prompts/kept"]) == (8, 1)


def test_a_prefix_follows_its_rollouts_until_it_is_gone_and_comes_back():
    run = OnePrompt(grow=GROW, expert=PREFIX)
    eighths = [8 * run.visit([], right, "t").outcome.prefix_share for right in [0, 0, 0, 0, 4, 1, 5, 8]]
    assert eighths == [4, 5, 6, 7, 7, 7, 7, 6]
    assert run.visit([], 8, "t", longest=0.2).history.prefix == 5 / 8
    assert run.visit(range(5), trace="t").history.prefix == 1 / 8  # shorter than what was used
    gone = run.visit([], trace="t")
    assert (gone.history.prefix, gone.size, gone.outcome.prefixed, run.retry([]).size) == (0, 8, [], 56)
    assert run.visit([], trace="t").outcome.prefix_share == 1 / 8


def test_rollouts_from_a_prefix_cost_but_solve_nothing():
    run = OnePrompt(grow=GROW | {"budget": 0.01}, expert=PREFIX)
    group = run.visit([], 8, "t")
    assert [each.number for each in group.outcome.rows] == list(range(16))
    assert (run.report.accuracy, run.report.rollouts, run.report.metrics["brorl/prompts/never_solved"]) == (0, 16, 1)
    assert (run.report.metrics["brorl/grow/extra_share"], run.tracker.growth.retries) == (0, {})
    assert not group_metrics.is_informative(group.outcome.rows)
    assert group_metrics.is_informative(run.visit([], 3, "t").outcome.rows)


def test_a_group_with_no_trace_grows_and_its_own_success_then_gives_the_prefix():
    run = OnePrompt(grow=GROW, expert=PREFIX | {"own": True})
    assert (run.visit([]).outcome.prefixed, run.retry([9]).size) == ([], 56)
    assert run.visit([]).outcome.prefix_share == 0.5


def test_each_of_a_prompts_two_groups_needs_a_baseline_and_passes_the_filter_alone():
    failed, plain = [row(n, False) for n in range(2)], [row(0, False, uid="b")]
    prefixed = [row(n, n == 2, is_later=True, prefix_len=3) for n in (2, 3)]
    assert minibatches.drop_untrainable_groups(failed + prefixed + plain, filters=False) == failed + prefixed + plain
    assert minibatches.drop_untrainable_groups(failed + prefixed + plain, filters=True) == prefixed + plain
    assert minibatches.drop_untrainable_groups(failed + prefixed[:1], filters=False) == failed
    assert minibatches.advantage_group_indices(failed + prefixed).tolist() == [0, 0, 1, 1]


# Copies of a prompt


def log_step(log, step, visits):
    log.record_step(step, seconds=1, generated_tokens=1, rollouts=8, accuracy=0, visits=visit_columns(visits))


def record_files(folder, start_from=None, dataset=(PROMPT,)):
    keys = {"record": {"start_from": start_from and str(start_from)}, "expert": {"own": True}}
    config = OmegaConf.create({"data": {}, "trainer": {"default_local_dir": str(folder)}, "brorl": keys})
    (files := RecordFiles(config, Settings(**keys))).start(dataset, None)
    return files


@pytest.mark.parametrize(
    ("copies", "streak", "status"),
    [
        ([[], [], []], -1, Status.NEVER_SOLVED),
        ([range(8)] * 3, 1, Status.ALWAYS_SOLVED),
        ([[], [1]], 0, Status.ALWAYS_SOLVED),
        ([range(8), [], []], 0, Status.ALWAYS_SOLVED),
    ],
)
def test_copies_in_one_step_are_one_visit_in_the_trainer_and_in_its_log(tmp_path, copies, streak, status):
    run, other = OnePrompt(), PROMPT | {"raw_prompt": "other"}
    first, *_, last = run.step([*map(run.group, copies), run.group([], prompt=other)])
    history = run.prompt_tracker.record.history(first.problem)
    assert (history.visits, history.streak, run.prompt_tracker.record.statuses()[0]) == (1, streak, status)
    assert history.pass_rate == sum(map(len, copies)) / (8 * len(copies))
    assert (run.report.new_prompts, len(run.report.visits)) == ([first, last], len(copies) + 1)
    log_step(RunLog(tmp_path, 0), 1, run.report.visits)
    assert Visits.read(tmp_path).record().rows.tobytes() == run.prompt_tracker.record.rows.tobytes()


@pytest.mark.parametrize("resumes", [True, False])
def test_an_earlier_releases_record_which_counted_each_copy_comes_to_agree_with_its_log(tmp_path, resumes):
    log, stored, problem = RunLog(tmp_path, 0), PromptRecord(), problem_id(PROMPT["raw_prompt"])
    for step in 1, 2, 3:
        log_step(log, step, visits := make_visits([(problem, 8, 0, 0, 0), ("b", 8, 0, 0, 0)] * 2))
        if step < 3:
            stored.add(step, visits)
    stored.set_prefix(problem, 0.5), stored.end_streak("b")
    (checkpoint := tmp_path / "global_step_2").mkdir()
    records.save_record(checkpoint, stored, {})
    files = record_files(tmp_path / "next", None if resumes else checkpoint)
    if resumes:
        saved = {"draws": files.prompt_tracker.state_dict()["draws"], "choices": {}, "started_from": None}
        files.load(checkpoint, {"record": saved}, has_new_data=False)
    else:
        log = RunLog(tmp_path / "next", 0, visits=visit_columns(files.earlier_visits))
        log_step(log, 1, make_visits([("c", 8, 0, 0, 0)]))
        assert Visits.read(tmp_path / "next").record().rows["visits"].tolist() == [2, 2, 1]
    history = files.prompt_tracker.record.history
    assert (history(problem), history("b").streak) == ((2, -2, 0, None, None, 0.5), 0)


def test_the_log_of_a_run_that_starts_from_a_checkpoint_keeps_each_retry_with_its_own_visit(tmp_path):
    log, problem = RunLog(tmp_path, 0), problem_id(PROMPT["raw_prompt"])
    for step, counts in enumerate([(8, 0, 0, 0), (0, 0, 24, 1), (8, 0, 0, 0), (0, 0, 24, 0)], 1):
        log_step(log, step, make_visits([(problem, *counts)]))
    (checkpoint := tmp_path / "global_step_4").mkdir()
    records.save_record(checkpoint, Visits.read(tmp_path).record(), {})
    files = record_files(tmp_path / "next", checkpoint)
    log = RunLog(tmp_path / "next", 0, visits=visit_columns(files.earlier_visits))
    log_step(log, 1, make_visits([("c", 8, 0, 0, 0)]))
    rebuilt = Visits.read(tmp_path / "next").record()
    assert rebuilt.rows["recent"][0, :2].tolist() == [[8, 0, 24, 0], [8, 0, 24, 1]]
    assert rebuilt.history(problem) == files.prompt_tracker.record.history(problem)


# One prompt with several golds


class Dataset(list):
    """As verl's, which keeps its file's rows in a table."""

    def __init__(self, golds):
        rows = [{"prompt": PROMPT["raw_prompt"], "reward_model": {"ground_truth": gold}} for gold in golds]
        super().__init__(PROMPT | each for each in rows)
        self.dataframe = datasets.Dataset.from_list(rows)


def run_on(files):
    run = OnePrompt(expert={"own": True})
    run.prompt_tracker = run.tracker.prompt_tracker = files.prompt_tracker
    return run


def test_a_success_is_no_expert_for_another_gold_and_stays_with_its_own_when_the_others_leave(tmp_path):
    one, two = data = Dataset("12")
    run = run_on(files := record_files(tmp_path, dataset=data))
    run.visit([3], prompt=one)
    of_two, of_one = run.visit([], prompt=two), run.visit([], prompt=one)
    assert (of_two.own_success, of_two.history.visits, of_one.own_success.text) == (None, 0, "3")
    files.save(tmp_path)
    later = run_on(record_files(tmp_path / "next", tmp_path, Dataset("1"))).visit([], prompt=one)
    assert (later.history.visits, later.own_success.text) == (2, "3")


def test_golds_that_an_earlier_release_pooled_start_from_their_shared_history_but_share_no_success(tmp_path):
    one, two = data = Dataset("12")
    run_on(files := record_files(tmp_path)).visit([3], prompt=one)
    files.save(tmp_path)
    run = run_on(record_files(tmp_path / "next", tmp_path, data))
    first, second = run.visit([], prompt=two), run.visit([], prompt=two)
    assert (first.history.pass_rate, first.own_success, second.history.pass_rate) == (1 / 8, None, 0)
