"""Tries the cheats on a bounded number of each source's rows, and reports what the reward pays for them."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterable

from tqdm import tqdm

from verl_brorl.cheats.answers import common_golds
from verl_brorl.cheats.findings import Finding, faults, findings, holes
from verl_brorl.cheats.trial import Attempt, Payment, Row, Trial
from verl_brorl.check.scan import FEWEST_ROWS, CheckReport, Example, Scan, format_tally
from verl_brorl.evaluation.scoring import TimedReward
from verl_brorl.text.prompts import with_question
from verl_brorl.text.terminal import Table, percent

# In all, and of one source. A row costs about eight calls, and a judge is paid for each.
_ROWS, _ROWS_OF_A_SOURCE = 256, 64
_MOST_ROWS = 2500  # under --sample 0


async def try_cheats(
    file: Scan, reward: TimedReward, failed: Collection[str], takes_all: bool, report: CheckReport
) -> None:
    """Scores responses that need no solving on some rows of each source, and adds the outcome to the report.

    `failed` are the sources on which the reward is known to fail.
    """
    sources: dict[str, dict[int, Example]] = defaultdict(dict)
    for example in (*(each for rows in file.first_rows.values() for each in rows), *file.sample):
        if example.data_source in file.first_rows and example.data_source not in failed:
            sources[example.data_source][example.number] = example
    if not sources:
        return
    most = _MOST_ROWS // len(sources) if takes_all else min(_ROWS // len(sources), _ROWS_OF_A_SOURCE)
    attempts: list[Attempt] = []
    for source, examples in tqdm(sources.items(), desc="Trying cheats", unit=" sources", delay=1, disable=None):
        attempts += await _try_source(source, list(examples.values()), max(most, FEWEST_ROWS), reward, report)
    if file.has_more_sources:
        report.notes.append(f"cheats were tried only on the first {len(file.first_rows)} sources")
    found = findings(attempts)
    report.cheats = _cheats_table(found)
    report.warnings += map(_describe_hole, holes(found))
    report.warnings += format_tally(faults(attempts), len(attempts), "cheats, which training would lose")


async def _try_source(
    source: str, examples: list[Example], most: int, reward: TimedReward, report: CheckReport
) -> list[Attempt]:
    """Has the reward score the cheats on at most `most` of one source's rows, and returns the attempts."""

    async def score(row: Row, response: str) -> Payment:
        try:
            result = await reward.score(source, response, row.gold, row.extra_info)
        except (Exception, SystemExit) as error:
            return Payment(fault=reward.explain(error))
        return Payment(result["score"], bool(result["acc"]))

    chosen = random.Random(0).sample(examples, min(most, len(examples)))
    rows = [
        Row(each.place, with_question(None, each.messages)["question"], each.gold, each.for_reward) for each in chosen
    ]
    trial = Trial(source, common_golds(source, (each.gold for each in examples)), score)
    attempts = await trial.run(rows)
    if trial.unwritten:
        report.notes.append(
            f"{source}: only blanks and the question were tried as cheats on {trial.unwritten:,} rows, since the gold "
            "is no answer, or is paid in none of the usual forms"
        )
    return attempts


def _cheats_table(found: Iterable[Finding]) -> Table:
    """Returns a table of how often each cheat was rewarded. Those that earn nothing share one line for a source."""
    rows: dict[str, list[list[str]]] = {}
    unpaid: dict[str, list[int]] = defaultdict(list)
    for each in found:
        shares = [percent(count / each.rows) for count in (each.paid, each.by_chance)]
        rows.setdefault(each.source, [])  # the sources keep their order
        if each.paid:
            rows[each.source].append([each.source, each.cheat, f"{each.rows:,}", *shares])
        else:
            unpaid[each.source].append(each.rows)
    for source, counts in unpaid.items():
        name = f"{len(counts)} other(s)" if rows[source] else f"all {len(counts)}"
        rows[source].append([source, name, f"{max(counts):,}", percent(0), percent(0)])
    header = ["source", "cheat", "rows", "paid", "by chance"]
    return Table("Responses that need no solving", header, [row for each in rows.values() for row in each], 2)


def _describe_hole(hole: Finding) -> str:
    """Returns the warning that a cheat is rewarded more often than chance explains, with an example."""
    assert hole.example
    return (
        f"{hole.source}: the reward pays {hole.cheat} on {hole.paid:,} of {hole.rows:,} rows, and chance explains "
        f'{hole.by_chance:,} ({hole.example.place}: "{hole.example.response}")'
    )
