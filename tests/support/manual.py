"""What the manual says, for the tests that hold the code to it."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").glob("*.md"))]
_OURS = re.compile(r"brorl/|val-core/.*pass@|val-aux/lost")


def undocumented_metrics(names):
    """Those of the plugin's that no table of docs/metrics.md lists. A word in capitals there stands for any."""
    listed = re.findall(r"`([^`]+)`", "".join(re.findall(r"(?m)^\|[^|]*", (ROOT / "docs/metrics.md").read_text())))
    documented = re.compile("|".join(re.sub("[A-Z]+", ".+", re.escape(name)) for name in listed))
    return sorted(name for name in names if _OURS.match(name) and not documented.fullmatch(name))
