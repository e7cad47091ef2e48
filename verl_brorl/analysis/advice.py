"""What may hold a run back, and what to try that is not on already. docs/training.md gives the same advice."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from verl_brorl.analysis.runs import Run
from verl_brorl.files.records import TRAIN
from verl_brorl.record.table import Status
from verl_brorl.run_log import Step

_MANY = 0.25  # of the groups
_MUCH_FORGOTTEN = 0.05  # of the problems
_LARGE_N, _LARGEST_GROUP = 512, 65_536
_NEAR_THE_LIMIT = 0.8
_LOW_ENTROPY = 0.2  # of that at the start

_NO_PROMISE = (
    "None of this is sure to help. In our study, growth, own successes and experts raised pass@k, often at some cost "
    "in pass@1. Compare with a control that goes on unchanged."
)


class _LoggedSettings:
    """The settings of the run's latest launch. One that its log lacks, or has in another form, is None."""

    def __init__(self, logged: Mapping[str, Any]) -> None:
        self._logged = logged

    def __bool__(self) -> bool:
        return bool(self._logged)

    def __getitem__(self, key: str) -> Any:
        value: Any = self._logged
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    def number(self, key: str) -> float | None:
        """Returns the setting if it is a number, and otherwise None."""
        return value if isinstance(value := self[key], int | float) else None

    def skips(self, kind: str) -> bool:
        """Returns whether the run sometimes skips prompts of this kind, "solved" or "unsolved"."""
        return (base := self.number(f"revisit.{kind}")) is not None and base < 1


def latest_steps(run: Run) -> list[Step]:
    """Returns the last quarter of the run's steps."""
    return [step for _, step in sorted(run.history.steps.items())][-max(1, len(run.history.steps) // 4) :]


def mean_group_share(steps: Sequence[Step], name: str) -> float:
    """Returns the mean share of one kind of group, such as "all_wrong", over the steps that log it."""
    return fmean(step.groups.get(name, 0) for step in steps if step.groups)


def advice(run: Run, is_falling: bool) -> list[str]:
    """Returns likely causes of a stall, and lines that start with "Try", the most promising first."""
    if not (latest := latest_steps(run)):
        hint = "To see what holds it back, also give the folder of its trainer.rollout_data_dir."
        return [hint] if run.dumps else []
    steps, method = [step for _, step in sorted(run.history.steps.items())], _LoggedSettings(run.history.method)
    lines = [
        *_advise_on_length(run, latest),
        *_advise_on_groups(run, latest, method),
        *_warn_of_entropy_collapse(steps, latest),
    ]
    decline = list(_advise_on_decline(run, is_falling))
    lines = decline + lines if is_falling else lines + decline
    if lines and not method:
        lines.append("The log does not name the run's settings, so it gets no advice on methods.")
    if any(line.startswith("Try") for line in lines):
        lines.append(_NO_PROMISE)
    return lines


def _advise_on_length(run: Run, latest: Sequence[Step]) -> Iterator[str]:
    """Yields advice if the latest responses are near the length limit on average."""
    sampling = run.history.sampling[max(run.history.sampling)] if run.history.sampling else []
    limit = max((each.get("max_tokens") or 0 for each in sampling), default=0)
    length = sum(step.generated_tokens for step in latest) / max(1, sum(step.rollouts for step in latest))
    if 0 < _NEAR_THE_LIMIT * limit <= length:
        yield f"The latest responses have {length:,.0f} of {limit:,.0f} tokens on average, so many may be cut off."
        yield "Try a larger data.max_response_length."


def _advise_on_groups(run: Run, latest: Sequence[Step], method: _LoggedSettings) -> Iterator[str]:
    """Yields advice on all-wrong and on all-right groups if they are many, the more common kind first."""
    if not any(step.groups for step in latest):
        return
    wrong, right = mean_group_share(latest, "all_wrong"), mean_group_share(latest, "all_right")
    causes = [
        (wrong, _advise_on_all_wrong(run, wrong, latest, method)),
        (right, _advise_on_all_right(run, right, method)),
    ]
    for share, lines in sorted(causes, key=lambda cause: -cause[0]):
        if share >= _MANY:
            yield from lines
    if run.dumps and not wrong + right:
        yield "No dumped group is all wrong or all right. Under dynamic sampling, verl dumps no such group."
    elif max(wrong, right) < _MANY:
        yield f"{1 - wrong - right:.0%} of the latest groups were mixed, so it does not lack groups to learn from."


def _advise_on_all_wrong(run: Run, share: float, latest: Sequence[Step], method: _LoggedSettings) -> Iterator[str]:
    """Yields the share of groups without a right rollout, and the settings that may lower it."""
    never = ""
    if training := run.statuses.get(TRAIN):
        count, visited = training.last.counts[Status.NEVER_SOLVED], training.last.problems
        never = f", and {count:,} of the {visited:,} visited problems were never solved"
    yield f"{share:.0%} of the latest groups were all wrong in their first round{never}."
    if not any(step.accuracy for step in run.lineage.steps.values()):
        flags = "+recipe=plugin brorl.rehearse=true" if run.dumps else "brorl.rehearse=true"
        yield f"Try {flags}, which checks that the reward pays a right answer, since no first round has had one."
    if method:
        yield from _advise_more_rollouts(latest, method)
    if method and not run.dumps:
        yield from _advise_on_unsolved_prompts(run, method)


def _advise_more_rollouts(latest: Sequence[Step], method: _LoggedSettings) -> Iterator[str]:
    """Yields the one setting, if any, that would give failing prompts more rollouts."""
    n, max_n, cap = method.number("n") or 1, method.number("grow.max_n"), max(step.cap or 0 for step in latest)
    # The budget stops nothing where few prompts fail, or where experts take the place of growth.
    visits, budget = [step.visits for step in latest if step.visits is not None], method.number("grow.budget") or 1
    later, first = (sum(int(each[name].sum()) for each in visits) for name in ("later_samples", "samples"))
    extra = later / max(1, first)
    if max_n is None and n < _LARGE_N:
        growth = f"brorl.grow.max_n={_LARGE_N}" if "adaptive" in str(method["recipe"]) else "+method=adaptive"
        yield f"Try {growth}, which gives more than {n:g} rollouts to the prompts that fail."
    elif max_n and cap and cap < max_n and extra >= _NEAR_THE_LIMIT * budget:
        yield f"Try brorl.grow.budget={2 * budget:g}: the budget stops groups at {cap:,.0f} of {max_n:,.0f} rollouts."
    elif max_n and cap and extra and max_n <= cap and max_n < _LARGEST_GROUP:
        yield f"Try brorl.grow.max_n={min(4 * max_n, _LARGEST_GROUP):.0f}: groups may already grow to their limit."


def _advise_on_unsolved_prompts(run: Run, method: _LoggedSettings) -> Iterator[str]:
    """Yields settings that may help with failing prompts: no skipping, the model's own successes, and expert traces."""
    if method.skips("unsolved"):
        yield "Try brorl.revisit.unsolved=1: a prompt that is skipped gets no chance to be solved."
    waits = "" if method["expert.when"] == "unsolved" else " brorl.expert.when=unsolved"
    if (training := run.statuses.get(TRAIN)) and not (method["expert.key"] or method["expert.own"]):
        rows = training.record.rows
        if failing := int((rows["in_data"] & (rows["solved_visits"] > 0) & (rows["streak"] < 0)).sum()):
            yield f"Try brorl.expert.own=true: {failing:,} problem(s) failed at their latest visit after a success."
    if not method["expert.key"]:
        yield f"Try brorl.expert.key=target{waits}, if you have traces. It can cost pass@1."


def _advise_on_all_right(run: Run, share: float, method: _LoggedSettings) -> Iterator[str]:
    """Yields the share of groups without a wrong rollout, and ways to spend less on them."""
    yield f"{share:.0%} of the latest groups were all right, and such a group teaches nothing."
    if run.dumps:
        yield "Try +method=adaptive, which does not train on a group whose scores are equal."
    if not (training := run.statuses.get(TRAIN)):
        yield "Try harder prompts."
        return
    picking = f"--pass-rates {shlex.quote(str(run.folder))} --max-pass-rate 0.9"
    yield f"Try harder prompts. This keeps those that it has: verl-brorl prepare DATA {picking} --out harder.parquet"
    comes_back = training.visited_once() < training.last.problems
    if method and comes_back and not run.dumps and not method.skips("solved") and method["choice"] in (None, "default"):
        yield "Try brorl.revisit.solved=0.5, which spends fewer rollouts on prompts that are always right."


def _advise_on_decline(run: Run, is_falling: bool) -> Iterator[str]:
    """Yields advice to go back to a checkpoint if accuracy is falling or many problems were forgotten."""
    counts = [(each.last.counts[Status.FORGOTTEN], each.last.problems) for each in run.statuses.values()]
    forgotten = sum(count for count, problems in counts if count >= _MUCH_FORGOTTEN * problems)
    if forgotten or is_falling:
        cause = f"it has forgotten {forgotten:,} problem(s)" if forgotten else "accuracy has fallen"
        yield f"Try an earlier checkpoint with a lower actor_rollout_ref.actor.optim.lr, as {cause}."


def _warn_of_entropy_collapse(steps: Sequence[Step], latest: Sequence[Step]) -> Iterator[str]:
    """Yields a warning if the latest entropy is a small share of that at the start."""
    ends = [[step.token_entropy for step in part if step.token_entropy] for part in (steps[: len(latest)], latest)]
    if all(ends) and (last := fmean(ends[1])) < _LOW_ENTROPY * (first := fmean(ends[0])):
        yield f"Entropy has fallen from {first:.2g} to {last:.2g} nats a token, so the model tries few new things."
