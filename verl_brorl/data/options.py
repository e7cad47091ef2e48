"""How `prepare` converts a row."""

from dataclasses import dataclass
from typing import Literal

from verl_brorl.data.choices import Reading


@dataclass(frozen=True)
class ConvertOptions:
    """None stands for the default, which depends on the row."""

    data_source: str | None = None
    instruction: str | None = None
    system: str | None = None
    experts: int | None = None
    verify: bool = True
    gold_list: Literal["parts", "alternatives"] | None = None
    gold_comma: Literal["decimal", "keep"] | None = None
    choice_gold: Reading | None = None
    seed: int = 0
    sandbox_url: str | None = None
    kept_columns: tuple[str, ...] = ()
    judges_last: bool = False  # as for supervised training, which judges no trace
