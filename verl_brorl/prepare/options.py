"""How `prepare` converts rows, and what it counts on the way."""

from dataclasses import dataclass, field
from typing import Literal

from verl_brorl.prepare.answers import Reading
from verl_brorl.text.terminal import Tally


@dataclass(frozen=True)
class ConvertOptions:
    """The flags that say how a row is converted. None stands for the default, which depends on the row."""

    data_source: str | None = None
    instruction: str | None = None
    system: str | None = None
    experts: int | None = None
    verify: bool = True
    keep_partial: bool = False
    gold_list: Literal["parts", "alternatives"] | None = None
    gold_comma: Literal["decimal", "keep"] | None = None
    choice_gold: Reading | None = None
    seed: int = 0
    sandbox_url: str | None = None
    kept_columns: tuple[str, ...] = ()
    judges_last: bool = False  # as for supervised training, which judges no trace


@dataclass
class Tallies:
    """What happened to the rows of all sources."""

    rows_read: int = 0
    dropped: Tally = field(default_factory=Tally)
    without_expert: Tally = field(default_factory=Tally)
    changed: Tally = field(default_factory=Tally)
    warnings: Tally = field(default_factory=Tally)
