"""One validation of one run, and what a reader must know before trusting or comparing its scores."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from verl_brorl.run_log import Gaps, ProblemCount

MARK = "*"
CAUTION = "Caution:"
_GYM = "reasoning_gym"


def benchmark_of(source: str) -> str:
    """Reasoning Gym's tasks are one benchmark, or they would outvote all others."""
    return _GYM if source.startswith(f"{_GYM}/") else source


@dataclass(frozen=True)
class Validation:
    run: str
    step: int | None  # None for a model that `evaluate` scored
    counts: Sequence[ProblemCount]
    gaps: Mapping[str, Gaps]  # by source
    sampling: Sequence[Mapping[str, float | None]]  # empty if the log does not say

    @property
    def name(self) -> str:
        return self.run if self.step is None else f"{self.run} (step {self.step:,})"

    @property
    def benchmark_gaps(self) -> dict[str, Gaps]:
        totals: dict[str, Gaps] = defaultdict(Gaps)
        for source, gaps in sorted(self.gaps.items()):
            totals[benchmark_of(source)] += gaps
        return dict(totals)

    @property
    def settings(self) -> str:
        """Equal for settings that sample alike."""
        return " and ".join(sorted(set(map(_settings, self.sampling))))

    def mark(self, source: str | None) -> str:
        """For a score on that source, or on all of them."""
        return MARK * bool(self.gaps if source is None else self.gaps.get(source))


def _settings(sampling: Mapping[str, float | None]) -> str:
    temperature, top_p, top_k, tokens = map(sampling.get, ("temperature", "top_p", "top_k", "max_tokens"))
    parts = ["greedy"]
    if temperature != 0 and top_k != 1:
        parts = ["the server's temperature" if temperature is None else f"temperature {temperature:g}"]
        parts += [f"top_p {top_p:g}"] if top_p and top_p < 1 else []
        parts += [f"top_k {top_k:.0f}"] if top_k and top_k > 0 else []
    return ", ".join(parts + ([f"up to {tokens:,.0f} tokens"] if tokens else []))


def sampled_differently(validations: Sequence[Validation]) -> bool:
    return len({_settings(sampling) for each in validations for sampling in each.sampling}) > 1


def cautions(validations: Sequence[Validation]) -> list[str]:
    """The notes for a table or a plot that shows these together."""
    return [*sampling_notes(validations), *filter(None, map(_gap_note, validations))]


def sampling_notes(validations: Sequence[Validation]) -> Iterator[str]:
    runs: dict[str, dict[str, None]] = defaultdict(dict)
    for each in validations:
        runs[each.settings].setdefault(each.run)
    unknown = runs.pop("", {})
    if sampled_differently(validations):
        listed = "; ".join(f"{settings} in {', '.join(names)}" for settings, names in runs.items())
        yield f"{CAUTION} the sampling settings differ, which alone can move a score: {listed}."
    if unknown and len({each.run for each in validations}) > 1:
        yield f"The sampling settings of {', '.join(unknown)} are not logged. Check that they are the same in all."


def _gap_note(validation: Validation) -> str:
    def counted(gaps: Gaps) -> str:
        kinds = {"missing sample": gaps.missing, "verifier time-out": gaps.timeouts, "verifier error": gaps.errors}
        return ", ".join(f"{count:,} {kind}(s)" for kind, count in kinds.items() if count)

    listed = "; ".join(f"{counted(gaps)} in {name}" for name, gaps in validation.benchmark_gaps.items())
    return listed and f"{CAUTION} {validation.name} is marked {MARK} for {listed}."
