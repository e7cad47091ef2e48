"""The log that a run keeps of itself, in its folder, for `verl-brorl report`. docs/metrics.md gives the format.

The file is only ever appended to. Which records still count after a resume is decided on reading.
Every line names its version, as a run may be resumed under another release. New fields and new kinds of record do
not raise the version, so readers pass over them.
"""

from verl_brorl.run_log.reading import read_history
from verl_brorl.run_log.records import FILE_NAME, Gaps, History, ProblemCount, Step
from verl_brorl.run_log.writing import RunLog, visit_columns

__all__ = ["FILE_NAME", "Gaps", "History", "ProblemCount", "RunLog", "Step", "read_history", "visit_columns"]
