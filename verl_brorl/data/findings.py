"""What `check` reports."""

from dataclasses import dataclass, field

from verl_brorl.data.tally import Tally


@dataclass
class Findings:
    errors: list[str] = field(default_factory=list)  # training would crash or learn nothing
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    example: dict[str, str] = field(default_factory=dict)  # one expert row as it will be tokenised


def counted(tally: Tally, out_of: int, unit: str = "rows") -> list[str]:
    return [f"{count:,} of {out_of:,} {unit}: {reason}" for count, reason in tally]
