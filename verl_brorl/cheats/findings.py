"""What the attempts come to, for each source and cheat."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from verl_brorl.cheats.trial import Attempt
from verl_brorl.text.terminal import EXAMPLES, Tally


class Finding(NamedTuple):
    source: str
    cheat: str
    rows: int  # that were scored
    paid: int
    by_chance: int  # of those that were paid
    example: Attempt | None  # of a payment that chance does not explain


def findings(attempts: Iterable[Attempt]) -> list[Finding]:
    """Counts, for each source and cheat, the rows that were scored, rewarded, and rewarded by chance."""
    groups = defaultdict(list)
    for attempt in attempts:
        if not attempt.fault:
            groups[attempt.source, attempt.cheat].append(attempt)
    return [
        Finding(
            *key,
            rows=len(group),
            paid=sum(each.is_paid for each in group),
            by_chance=sum(each.is_chance for each in group),
            example=next((each for each in group if each.is_hole), None),
        )
        for key, group in groups.items()
    ]


def holes(found: Iterable[Finding]) -> list[Finding]:
    """Returns the cheats that were rewarded more often than chance explains, the most successful first."""
    return sorted((each for each in found if each.example), key=lambda each: (each.by_chance - each.paid) / each.rows)


def faults(attempts: Iterable[Attempt]) -> Tally:
    """Counts the attempts on which the reward failed, by error."""
    tally = Tally()
    for attempt in attempts:
        if attempt.fault:
            is_listed = attempt.fault in tally.counts or len(tally.counts) < EXAMPLES  # an error may quote its response
            tally.add(attempt.fault if is_listed else "other errors", f"{attempt.cheat} on {attempt.place}")
    return tally
