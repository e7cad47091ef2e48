"""Reports on runs, and BroRL's token-level simulator. Nothing here needs verl or Ray."""

from verl_brorl.analysis.report import write_report

__all__ = ["write_report"]
