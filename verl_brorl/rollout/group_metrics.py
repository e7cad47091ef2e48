"""The figures of a step's groups, before any filter, and the errors and warnings that follow from them.

Accuracies come from first rounds alone, and costs from all rounds and retries.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from verl_brorl.core import mixed_share, powers_of_two
from verl_brorl.errors import UsageError
from verl_brorl.rewards.extras import finite_or_none
from verl_brorl.rows import Group, Row, StepReport

logger = logging.getLogger(__name__)

FAULTS = ("request", "agent_loop", "reward_timeout", "reward_error", "reward_not_finite")
_CONCURRENCY_ADVICE = "If the reward calls a service that limits its callers, set brorl.rollout.reward_concurrency. "
# Why a slot may get no expert, each with the cure that a warning gives.
CURES = {
    "missing": "the column brorl.expert.key is empty there",
    "too_long": "raise data.max_response_length",
    "beyond_context": "no rollout can be that long, so raise that context or use shorter traces",
    "unrewarded": "the reward function rejects them, and `verl-brorl check` shows which",
    "unfinished": "the chat template opens the thinking, and they never close it with </think>",
    "unscored": "the reward function failed on them",
    "no_tools": "they call tools, so give their rows the agent loop tool_agent, and those tools",
    "tool_limits": "no rollout may make those calls, so raise that limit in actor_rollout_ref.rollout.multi_turn",
    "bad_turns": "each call needs one tool message, no user may speak in between, and "
    "actor_rollout_ref.rollout.multi_turn.format must be the model's",
    "bad_log_probs": "brorl.expert.log_probs_key must hold one log-probability for each token, the stop token included",
    "gives_away": "they state their answers at once, so no prefix can come before those",
    "not_single_turn": "only single_turn_agent can continue a prefix",
}


def is_informative(rows: Iterable[Row]) -> bool:
    """Says whether a group passes dynamic sampling, which it does if its rows' filter values differ.

    Experts count, so a group of failures with a correct expert passes.
    """
    values = {(not row.prefix_len, row.filter_value) for row in rows}
    return len(values) > len({is_plain for is_plain, _ in values})  # rollouts from a prefix are a group of their own


def check_lost_rows(groups: Sequence[Group], planned: int, max_lost_share: float) -> None:
    """Stops the run once too many rows are lost, of the `planned` ones or of all that have ended if those are more."""
    faulty = [group.outcome for group in groups if group.outcome.lost]
    if not faulty:
        return
    lost = sum((outcome.lost for outcome in faulty), Counter())
    rows = max(planned, sum(len(group.outcome.rows) for group in groups) + lost.total())
    if lost.total() > max_lost_share * rows:
        advice = _CONCURRENCY_ADVICE if lost["reward_error"] + lost["reward_timeout"] > lost.total() / 2 else ""
        # Only a server may recover by itself, so that a resume helps.
        error_type = RuntimeError if lost["request"] > lost.total() / 2 else UsageError
        raise error_type(
            f"{lost.total()} of {rows} rollouts were lost ({dict(lost)}), more than "
            f"brorl.rollout.max_lost_share={max_lost_share} allows. {advice}The first cause: {faulty[0].first_fault}"
        )


def warn_of_lost_rows(groups: Sequence[Group]) -> Counter[str]:
    """Warns if any rollouts were lost, and returns their number by kind of fault."""
    lost = sum((group.outcome.lost for group in groups), Counter())
    if lost:
        first = next(group.outcome.first_fault for group in groups if group.outcome.lost)
        logger.warning("%d rollouts were lost (%s). The first cause: %s", lost.total(), dict(lost), first)
    return lost


def count_distinct_prompts(kept: Sequence[Group], warn: bool) -> int:
    """Returns the number of different problems among the groups. With `warn`, it warns if many are repeats."""
    distinct = len({group.problem for group in kept})
    # A few repeats are normal where a step spans two passes over the data.
    if warn and kept and distinct <= 0.9 * len(kept):
        logger.warning(
            "This step's %d groups come from only %d different prompts: few in data.train_files have both right and "
            "wrong rollouts, so dynamic sampling draws the same ones again. Add prompts near the model's level, "
            "raise actor_rollout_ref.rollout.n, or lower data.train_batch_size.",
            *(len(kept), distinct),
        )
    return distinct


def _first_round_counts(groups: Iterable[Group]) -> list[tuple[int, int]]:
    """Returns the number of scored rollouts, and of right ones, in each first round that has any."""
    rollouts = (group.outcome.first_rollouts for group in groups)
    return [(len(rows), sum(row.correct for row in rows)) for rows in rollouts if rows]


def _accuracy(counts: Sequence[tuple[int, int]]) -> float:
    """Returns the share of right rollouts, from each group's number of rollouts and of right ones."""
    return sum(right for _, right in counts) / sum(size for size, _ in counts)


def too_few_groups_error(groups: Sequence[Group], kept: int, wanted: int, factor: int) -> UsageError:
    """Returns the error for a step in which dynamic sampling could not fill the batch."""
    counts = _first_round_counts(groups)
    return UsageError(
        f"Dynamic sampling kept {kept} of the {wanted} groups that it needs, from {len(groups)} prompts: "
        f"{sum(right == n for n, right in counts)} groups were all right and "
        f"{sum(right == 0 for _, right in counts)} all wrong. Use prompts nearer to the model's level, check the "
        f"reward with `verl-brorl check`, or raise brorl.rollout.max_prompts_factor={factor}."
    )


def report(groups: Sequence[Group], n: int, with_experts: bool, scored: bool) -> StepReport:
    """Returns a step's rollout metrics: lost rollouts, counts, latencies, accuracy and the use of experts."""
    counts, lost = _first_round_counts(groups), warn_of_lost_rows(groups)
    rollouts = sum(len(group.outcome.rollouts) + len(group.outcome.prefixed) for group in groups)
    tokens = sum(row.loss_tokens for group in groups for row in group.outcome.rows if not row.is_expert)
    metrics: dict[str, float] = {f"brorl/lost/{kind}": lost[kind] for kind in FAULTS}
    metrics |= {
        "brorl/lost/share": lost.total() / max(1, rollouts + lost.total()),
        "brorl/rollout/retries": sum(group.outcome.retries for group in groups),
        "brorl/rollout/count": rollouts,
        "brorl/rollout/unfinished_share": sum(group.outcome.unfinished for group in groups) / max(1, rollouts),
        "brorl/rollout/generated_tokens": tokens,
    }
    metrics |= _latency_metrics(groups, scored)
    if counts and scored:
        metrics["brorl/rollout/accuracy"] = _accuracy(counts)
        metrics |= _group_shares(counts, n) | _reward_means(groups) | _domain_metrics(groups)
    if with_experts and groups:
        metrics |= _expert_metrics(groups)
    return StepReport(metrics, metrics.get("brorl/rollout/accuracy"), rollouts, tokens)


def _latency_metrics(groups: Sequence[Group], scored: bool) -> dict[str, float]:
    """Returns the metrics of the time spent on rewards and in tools, with the tools' errors."""
    outcomes, metrics = [group.outcome for group in groups], dict[str, float]()
    if scored and (seconds := [each for outcome in outcomes for each in outcome.reward_seconds]):
        metrics |= {"brorl/reward_s/mean": fmean(seconds), "brorl/reward_s/max": max(seconds)}
    if seconds := [each for outcome in outcomes for each in outcome.tool_seconds]:
        metrics |= {"brorl/tools/seconds/mean": fmean(seconds), "brorl/tools/seconds/max": max(seconds)}
        metrics["brorl/tools/rollouts"] = len(seconds)
        metrics["brorl/tools/errors"] = sum(outcome.tool_errors for outcome in outcomes)
    return metrics


def _group_shares(counts: Sequence[tuple[int, int]], n: int) -> dict[str, float]:
    """Returns the shares of groups that are all wrong, mixed and all right, and the mixed share at smaller sizes."""
    shares = {
        "brorl/groups/all_wrong": fmean(right == 0 for _, right in counts),
        "brorl/groups/mixed": fmean(0 < right < size for size, right in counts),
        "brorl/groups/all_right": fmean(right == size for size, right in counts),
    }
    for k in powers_of_two(n)[1:]:
        if k < n:
            shares[f"brorl/groups/mixed@{k}"] = fmean(mixed_share(size, right, min(k, size)) for size, right in counts)
    return shares


def _domain_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Returns the accuracy and the number of groups of each domain, which is the data's `ability`."""
    by_domain: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for group in groups:
        by_domain[group.domain] += _first_round_counts([group])
    metrics: dict[str, float] = {}
    for domain, counts in by_domain.items():
        if not counts:
            continue
        metrics[f"brorl/domain/{domain}/accuracy"] = _accuracy(counts)
        metrics[f"brorl/domain/{domain}/groups"] = len(counts)
    return metrics


def _reward_means(groups: Iterable[Group]) -> dict[str, float]:
    """Returns the mean of each numeric value that the reward function gave, over the first rounds' rollouts."""
    values = defaultdict(list)
    for group in groups:
        for row in group.outcome.first_rollouts:
            for name, value in group.outcome.reward_info.get(row.key, {}).items():
                values[name].append(value)
    finite = {name: [value for value in finite_or_none(name, values[name]) if value is not None] for name in values}
    return {f"brorl/reward/{name}": fmean(column) for name, column in finite.items() if column}


def prefix_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Returns how many groups continued a prefix, how many of those were mixed, and the prefixes' mean share."""
    prefixed = [(group.outcome.prefix_share, rows) for group in groups if (rows := group.outcome.prefixed)]
    mixed = sum(len({row.correct for row in rows}) > 1 for _, rows in prefixed)
    metrics: dict[str, float] = {"brorl/prefix/groups": len(prefixed), "brorl/prefix/mixed": mixed}
    return metrics | ({"brorl/prefix/share": fmean(share for share, _ in prefixed)} if prefixed else {})


def _expert_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Returns the metrics of experts used and rejected, and warns if fewer than half of their slots were filled."""
    places = sum((group.outcome.experts for group in groups), Counter())
    if places["used"] < places.total() / 2:
        notes = {kind: note for group in groups for kind, note in group.outcome.expert_notes.items()}
        reasons = [
            f"{places[kind]} {kind}{f' (such as {notes[kind]})' if kind in notes else ''}: {cure}"
            for kind, cure in CURES.items()
            if places[kind]
        ]
        logger.warning(
            "Only %d of this step's %d experts are in use. %s.",
            places["used"],
            places.total(),
            "; ".join(reasons),
        )
    only_expert = [
        group.outcome.experts["used"] > 0
        and not (group.outcome.prefix_share or any(row.correct for row in group.outcome.first_rollouts))
        for group in groups
        if not group.is_retry
    ]
    metrics: dict[str, float] = {f"brorl/expert/{kind}": places[kind] for kind in ("used", *CURES)}
    metrics["brorl/expert/own"] = sum(group.outcome.own_traces for group in groups)
    if places:
        metrics["brorl/expert/used_share"] = places["used"] / places.total()
    return metrics | {"brorl/groups/expert_only": fmean(only_expert or [0])}
