"""A table of text, which the terminal and the page both show. Whoever shows it escapes it."""

from dataclasses import dataclass, field

BLANK = "-"


@dataclass(frozen=True)
class Table:
    """The first `text_columns` columns hold names, and the others figures."""

    title: str
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    text_columns: int = 1
    notes: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # what it comes to, said above it


def percent(share: float) -> str:
    return f"{share:.2%}"
