"""Whether the user's reward pays a right answer, which the twin will never write, and whether it pays a cheat."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from verl_brorl.cheats.findings import faults, findings, holes
from verl_brorl.cheats.forms import ANSWER_FORMS, WRONG_ANSWER, gold_answers
from verl_brorl.cheats.trial import Attempt
from verl_brorl.config.scoring import KEEP_OWN_REWARD
from verl_brorl.errors import UsageError
from verl_brorl.rehearsal.observations import RewardTrial
from verl_brorl.rewards.routing import find_domain

TRACES = "brorl_rehearsal_traces"  # a column that asks a rollout worker to try the reward on its row
COMMON_GOLDS = "brorl_rehearsal_common_golds"  # one that asks it to try the cheats too
WRONG_ANSWERS = [form.write(WRONG_ANSWER) for form in ANSWER_FORMS]


def get_ground_truth(columns: Mapping[str, Any]) -> Any:
    """Returns a row's `reward_model.ground_truth`, or None. A dataset class of the user's may give anything."""
    reward_model = columns.get("reward_model")
    return reward_model.get("ground_truth") if isinstance(reward_model, Mapping) else None


def right_answers(source: str, gold: Any) -> list[str]:
    """Returns the ground truth written in each usual answer format, or nothing if it is no answer, such as tests."""
    golds = gold_answers(source, gold) if find_domain(source, gold).gold_is_final_answer else []
    return [form.write(gold) for gold in golds[:1] for form in ANSWER_FORMS]


def zero_reward(**arguments: Any) -> dict[str, float]:
    """Scores every response 0, in place of a reward model and of a function that would call one."""
    return {"score": 0.0, "acc": 0.0}


def judge_reward(trials: Sequence[RewardTrial]) -> list[str]:
    """Returns the report's sentences on the reward. Raises if a source's right answers never beat a wrong one."""
    by_source = defaultdict(list)
    for trial in trials:
        by_source[trial.source].append(trial)
    if unreadable := {source: each for source, each in by_source.items() if all(t.is_unreadable for t in each)}:
        raise UsageError(
            f"This package's reward can read no gold that we tried of {_list_sources(unreadable)}. {KEEP_OWN_REWARD}"
        )
    paid = {
        trial.source: trial
        for trial in trials
        if _beats_wrong_answer(trial, trial.trace) or _beats_wrong_answer(trial, trial.gold)
    }
    # If traces earn the reward and no usual form does, it wants a form of its own, in which we cannot write a gold.
    has_own_form = bool(paid) and not any(_beats_wrong_answer(trial, trial.gold) for trial in trials)
    tried = [trial for trial in trials if trial.trace is not None or (trial.gold is not None and not has_own_form)]
    if unpaid := {trial.source: trial for trial in tried if trial.source not in paid}:
        example = next(iter(unpaid.values()))
        raise UsageError(
            f"The reward pays no right answer of {_list_sources(unpaid)}: the best got {_best_score(example):g}, "
            f"and a wrong one {example.wrong:g}.\n"
            "We tried the row's traces, and its gold as \\boxed{...}, after #### or Answer:, in <answer> tags and "
            "alone.\nIf the reward wants another form, put a right response in the column target."
        )
    sentences = []
    if paid:
        example = next(iter(paid.values()))
        scores = f"{_best_score(example):g}, against {example.wrong:g} for a wrong one"
        sentences.append(f"It pays a right answer of {_list_sources(paid)} ({scores}).")
    if lenient := {trial.source: trial for trial in trials if trial.wrong_counts_as_right}:
        sentences.append(
            f"WARNING: a wrong answer of {_list_sources(lenient)} counts as right. Raise brorl.right_at, or return acc."
        )
    if by_loop := {trial.source: trial for trial in trials if trial.wrong is None}:
        sentences.append(f"Not shown for {_list_sources(by_loop)}, whose agent loop scores its own rollouts.")
    if unknown := [source for source in by_source if source not in paid and source not in by_loop]:
        sentences.append(
            f"It scores {_list_sources(unknown)} without an error, but we had no right answer to try there."
        )
    return sentences


def judge_cheats(attempts: Sequence[Attempt]) -> list[str]:
    """Returns the report's sentences on which cheats were rewarded. They fail no rehearsal, since the run works."""
    results, sentences = findings(attempts), []
    if exploits := holes(results):
        hole, more = exploits[0], f", and {len(exploits) - 1} more cheat(s)" if len(exploits) > 1 else ""
        assert hole.example
        sentences.append(
            f"WARNING: it pays {hole.cheat} on {hole.paid} of {hole.rows} rows of {hole.source}, where chance explains "
            f'{hole.by_chance} ("{hole.example.response}"){more}. See `verl-brorl check`.'
        )
    elif results:
        sentences.append("It pays no cheat that we tried.")
    if failed := faults(attempts).counts:
        sentences.append(f"{failed.total()} cheat(s) got no score: {next(iter(failed))[:160]}.")
    return sentences


def _beats_wrong_answer(trial: RewardTrial, score: float | None) -> bool:
    return score is not None and trial.wrong is not None and score > trial.wrong


def _best_score(trial: RewardTrial) -> float:
    """Returns the higher of the scores that the row's traces and its ground truth got."""
    return max(score for score in (trial.trace, trial.gold) if score is not None)


def _list_sources(sources: Collection[str]) -> str:
    """Returns the first three sources' names and a count of the rest, for a message."""
    return ", ".join(list(sources)[:3]) + (f" and {len(sources) - 3} more sources" if len(sources) > 3 else "")
