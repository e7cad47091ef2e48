"""Two validations side by side: a run's first and last, or the last of two runs.

Scores are set against each other only on the same problems, and only at a k that every one of them has samples for.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from verl_brorl.analysis.runs import Run, benchmark_of
from verl_brorl.core.coverage import pass_at_k, powers_of_two
from verl_brorl.files.migrations import merge_golds_like
from verl_brorl.run_log import ProblemCount

Counts = Sequence[ProblemCount]
Source = str | None  # None is all sources together, which no name of a user's can collide with.

_pass_at_k = lru_cache(maxsize=1 << 16)(pass_at_k)  # Most problems share their counts with others.


@dataclass(frozen=True)
class Pairing:
    """Two validations of the same problems in the same order, unless one is empty. `unpaired` ones were left out."""

    before: Counts
    after: Counts
    unpaired: int = 0

    @property
    def paired(self) -> bool:
        """Returns whether both sides have problems."""
        return bool(self.before and self.after)

    @property
    def samples(self) -> list[int]:
        """Returns the distinct numbers of samples that the problems have, in rising order."""
        return sorted({count.samples for count in (*self.before, *self.after)})

    @property
    def ks(self) -> list[int]:
        """Returns the values of k for pass@k: the powers of two up to the fewest samples, and that number."""
        fewest = self.samples[0]
        return sorted({*powers_of_two(fewest), fewest})

    def only_after_and_before(self) -> tuple[float, float]:
        """Returns how many problems are solved only after, and how many only before, within the largest k samples.

        Where a problem has more than k samples, this is the expected count over draws of k of them.
        """
        before, after = (pass_rates(counts, self.ks[-1]) for counts in (self.before, self.after))
        return float(((1 - before) * after).sum()), float((before * (1 - after)).sum())


def pass_rates(counts: Counts, k: int) -> np.ndarray:
    """Returns each problem's unbiased estimate of pass@k."""
    return np.array([_pass_at_k(count.samples, count.correct, k) for count in counts])


def source_label(source: Source) -> str:
    """Returns the name under which a data source is shown. None stands for all sources."""
    return "(all sources)" if source is None else source


def by_source(counts: Counts) -> dict[str, list[ProblemCount]]:
    """Groups the problems' counts by data source."""
    groups = defaultdict(list)
    for count in counts:
        groups[count.source].append(count)
    return groups


def pair_up(before: Counts, after: Counts) -> dict[Source, Pairing]:
    """Matches two validations' problems, for each source and under None for all together where there are several.

    A source with no problem in common keeps only its later side.
    """
    old, new = by_source(before), by_source(after)
    pairings: dict[Source, Pairing] = {
        source: _match_problems(old.get(source, []), new.get(source, [])) for source in sorted(old.keys() | new.keys())
    }
    pooled = sum(pairing.paired for pairing in pairings.values()) if before and after else len(pairings)
    return {None: _match_problems(before, after)} | pairings if pooled > 1 else pairings


def _match_problems(before: Counts, after: Counts) -> Pairing:
    """Returns the problems that both validations have, in the same order on both sides."""
    if not (before and after):
        return Pairing(before, after)
    before, after = merge_golds_like(after, before), merge_golds_like(before, after)
    earlier = {(count.source, count.problem): count for count in before}
    shared = [count for count in after if (count.source, count.problem) in earlier]
    if not shared:
        return Pairing([], after, unpaired=len(before))
    return Pairing(
        [earlier[count.source, count.problem] for count in shared], shared, len(before) + len(after) - 2 * len(shared)
    )


def on_shared_problems(validations: Sequence[Counts]) -> list[Counts]:
    """Returns each validation with only the problems that all of them have."""
    shared = validations[0]
    for counts in validations[1:]:
        if not (pairing := _match_problems(shared, counts)).paired:
            return [[] for _ in validations]
        shared = pairing.before
    return [_match_problems(shared, counts).after for counts in validations]


def pair_first_and_last(run: Run) -> dict[Source, Pairing]:
    """Matches the problems of the run's first and last validations, by source.

    A lone validation counts as before if it is at step 0, and otherwise as after.
    """
    steps, validations = run.validated_steps, run.history.validations
    if not steps:
        return {}
    if run.history.evaluated:
        return pair_up([], validations[0])
    before = validations[steps[0]] if len(steps) > 1 or steps[0] == 0 else []
    return pair_up(before, validations[steps[-1]] if steps[-1] > 0 else [])


def benchmark_weights(counts: Counts) -> np.ndarray:
    """Returns each problem's weight in a mean in which the benchmarks weigh alike."""
    sizes = Counter(benchmarks := [benchmark_of(count.source) for count in counts])
    return np.array([1 / (len(sizes) * sizes[name]) for name in benchmarks])
