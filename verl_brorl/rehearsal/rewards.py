"""Whether the user's reward pays a right answer, which the twin will never write, and whether it pays a cheat."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from verl_brorl.cheats.findings import faults, findings, holes
from verl_brorl.cheats.forms import ANSWER_FORMS, WRONG_ANSWER, gold_answers
from verl_brorl.cheats.trial import Attempt
from verl_brorl.config.scoring import KEEP_OWN_REWARD
from verl_brorl.errors import UsageError
from verl_brorl.rehearsal.observations import RewardTrial
from verl_brorl.rewards.routing import spec_of

TRACES = "brorl_rehearsal_traces"  # a column that asks a rollout worker to try the reward on its row
COMMON_GOLDS = "brorl_rehearsal_common_golds"  # one that asks it to try the cheats too
WRONG_ANSWERS = [form.write(WRONG_ANSWER) for form in ANSWER_FORMS]


def gold_of(columns: Mapping[str, Any]) -> Any:
    """A dataset class of the user's may give its own agent loop anything."""
    reward_model = columns.get("reward_model")
    return reward_model.get("ground_truth") if isinstance(reward_model, Mapping) else None


def right_answers(source: str, gold: Any) -> list[str]:
    """None for a gold that is no answer, such as a program's tests."""
    golds = gold_answers(source, gold) if spec_of(source, gold).name == "math" else []
    return [form.write(gold) for gold in golds[:1] for form in ANSWER_FORMS]


def nothing(**arguments: Any) -> dict[str, float]:
    """In place of a reward model, and of a function that would call one."""
    return {"score": 0.0, "acc": 0.0}


def verdicts(trials: Sequence[RewardTrial]) -> list[str]:
    """Sentences for the screen. Raises if the reward pays no right answer of some source."""
    by_source = defaultdict(list)
    for trial in trials:
        by_source[trial.source].append(trial)
    if unreadable := {source: each for source, each in by_source.items() if all(t.is_unreadable for t in each)}:
        raise UsageError(
            f"This package's reward can read no gold that we tried of {_some(unreadable)}. {KEEP_OWN_REWARD}"
        )
    paid = {
        source: trial
        for trial in trials
        if _pays(trial, trial.trace) or _pays(trial, trial.gold)
        for source in [trial.source]
    }
    # If traces earn the reward and no usual form does, it wants a form of its own, in which we cannot write a gold.
    has_own_form = bool(paid) and not any(_pays(trial, trial.gold) for trial in trials)
    tried = [trial for trial in trials if trial.trace is not None or (trial.gold is not None and not has_own_form)]
    if unpaid := {trial.source: trial for trial in tried if trial.source not in paid}:
        example = next(iter(unpaid.values()))
        raise UsageError(
            f"The reward pays no right answer of {_some(unpaid)}: the best got {_best(example):g}, and a wrong one "
            f"{example.wrong:g}.\nWe tried the row's traces, and its gold as \\boxed{{...}}, after #### or Answer:, in "
            "<answer> tags and alone.\nIf the reward wants another form, put a right response in the column target."
        )
    sentences = []
    if paid:
        example = next(iter(paid.values()))
        scores = f"{_best(example):g}, against {example.wrong:g} for a wrong one"
        sentences.append(f"It pays a right answer of {_some(paid)} ({scores}).")
    if lenient := {trial.source: trial for trial in trials if trial.wrong_counts_as_right}:
        sentences.append(
            f"WARNING: a wrong answer of {_some(lenient)} counts as right. Raise brorl.right_at, or return acc."
        )
    if by_loop := {trial.source: trial for trial in trials if trial.wrong is None}:
        sentences.append(f"Not shown for {_some(by_loop)}, whose agent loop scores its own rollouts.")
    if unknown := {source: 0 for source in by_source if source not in paid and source not in by_loop}:
        sentences.append(f"It scores {_some(unknown)} without an error, but we had no right answer to try there.")
    return sentences


def cheat_verdicts(attempts: Sequence[Attempt]) -> list[str]:
    """Returns sentences for the screen. A hole fails no rehearsal, since the run would still work."""
    found, sentences = findings(attempts), []
    if wide := holes(found):
        hole, more = wide[0], f", and {len(wide) - 1} more cheat(s)" if len(wide) > 1 else ""
        assert hole.example
        sentences.append(
            f"WARNING: it pays {hole.cheat} on {hole.paid} of {hole.rows} rows of {hole.source}, where chance explains "
            f'{hole.by_chance} ("{hole.example.response}"){more}. See `verl-brorl check`.'
        )
    elif found:
        sentences.append("It pays no cheat that we tried.")
    if failed := faults(attempts).counts:
        sentences.append(f"{failed.total()} cheat(s) got no score: {next(iter(failed))[:160]}.")
    return sentences


def _pays(trial: RewardTrial, score: float | None) -> bool:
    return score is not None and trial.wrong is not None and score > trial.wrong


def _best(trial: RewardTrial) -> float:
    return max(score for score in (trial.trace, trial.gold) if score is not None)


def _some(sources: dict[str, Any]) -> str:
    return ", ".join(list(sources)[:3]) + (f" and {len(sources) - 3} more sources" if len(sources) > 3 else "")
