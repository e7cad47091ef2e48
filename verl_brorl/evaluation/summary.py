"""An evaluation's tables: pass@k, and what its pass rates say about training."""

from collections.abc import Iterator
from statistics import fmean

from verl_brorl.analysis.scores import Counts, Pairing, by_source, pass_rates
from verl_brorl.analysis.table import BLANK, Table, percent
from verl_brorl.core.coverage import mixed_share
from verl_brorl.evaluation.writing import Totals

_SMALL_N = 8


def summary_tables(totals: Totals) -> list[Table]:
    sources = dict(sorted(by_source(totals.counts).items()))
    most = max(count.samples for count in totals.counts)
    ks = sorted({k for counts in sources.values() for k in Pairing([], counts).ks})
    marked = {source: f"{source} *" if gaps else source for source, gaps in totals.gaps.items()}
    scores = [
        [marked[source], f"{len(counts):,}", f"{(n := sum(count.samples for count in counts)):,}"]
        + [percent(pass_rates(counts, k).mean()) if k <= _fewest(counts) else BLANK for k in ks]
        + [f"{totals.tokens[source] / n:,.0f}" if totals.tokens[source] else BLANK]
        + [f"{totals.cut_off[source]:,}", f"{totals.gaps[source].missing:,}"]
        for source, counts in sources.items()
    ]
    scores += [
        [marked[source], "0", "0", *[BLANK] * (len(ks) + 2), f"{gaps.missing:,}"]
        for source, gaps in sorted(totals.gaps.items())
        if source not in sources
    ]
    header = ["source", "problems", "samples", *(f"pass@{k}" for k in ks), "mean tokens", "cut off", "failed"]
    tables = [Table("Scores", header, scores, notes=list(_caveats(totals)))]
    if most == 1:
        return tables
    sizes = [k for k in ks if k > 1]
    rows = [
        [marked[source], percent(_dead(counts)), percent(_always_right(counts))]
        + [percent(_useful(counts, n)) if n <= _fewest(counts) else BLANK for n in sizes]
        for source, counts in sources.items()
    ]
    header = ["source", "never right", "always right", *(f"useful at N={n}" for n in sizes)]
    notes = ["A group is useful if it has both a right and a wrong rollout.", suggestion(totals.counts)]
    return [*tables, Table("Prompts, for training", header, rows, notes=notes)]


def _caveats(totals: Totals) -> Iterator[str]:
    for source, gaps in sorted(totals.gaps.items()):
        if gaps.missing:
            yield f"{source}: {gaps.missing:,} sample(s) are missing, so the score is of the others only."
        if gaps.timeouts or gaps.errors:
            yield f"{source}: {gaps.timeouts:,} verifier time-out(s) and {gaps.errors:,} error(s) count as wrong."
        if count := totals.only_thinking[source]:
            yield (
                f"{source}: {count:,} finished response(s) are all reasoning, and count as wrong. "
                "A server's reasoning parser that does not fit the model can cause that."
            )


def _fewest(counts: Counts) -> int:
    return min(count.samples for count in counts)


def _dead(counts: Counts) -> float:
    return fmean(count.correct == 0 for count in counts)


def _always_right(counts: Counts) -> float:
    return fmean(count.correct == count.samples for count in counts)


def _useful(counts: Counts, n: int) -> float:
    return fmean(mixed_share(count.samples, count.correct, min(n, count.samples)) for count in counts)


def suggestion(counts: Counts) -> str:
    """The rules of thumb of docs/recipes.md."""
    most = max(count.samples for count in counts)
    if most < _SMALL_N:
        return f"For a suggested recipe, draw at least {_SMALL_N} samples a prompt, and better 64."
    if _always_right(counts) >= 0.5:
        return "Suggestion: most prompts are always right. Drop them with `prepare --pass-rates --max-pass-rate 0.9`."
    if _dead(counts) >= 0.5:
        return (
            "Suggestion: most prompts are never right. Get traces with `prepare --traces-from`, train on them with "
            "supervision, and then use +recipe=adaptive with brorl.expert.key=target."
        )
    if _dead(counts) >= 0.1 or _useful(counts, most) - _useful(counts, _SMALL_N) >= 0.1:
        return "Suggestion: +recipe=adaptive, since some prompts need more rollouts than a small group has."
    return "Suggestion: +recipe=prorl or +recipe=grpo. Small groups are already useful, so a large N would add little."
