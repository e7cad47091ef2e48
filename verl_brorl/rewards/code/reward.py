"""A response earns 1 if its program passes every test."""

import re
from typing import Any

from verl_brorl.rewards.code.imports import customary_imports
from verl_brorl.rewards.code.programs import program_of
from verl_brorl.rewards.code.tests import BadTests, are_tests, read_tests
from verl_brorl.rewards.sandbox.jobs import require_sandbox, run_job
from verl_brorl.rewards.sandbox.script import Toolkit
from verl_brorl.rewards.spec import RewardOptions, RewardSpec, result

ASK_FOR_CODE = "Give your final program in one ```python code block at the end."
_TOOLKIT = Toolkit(("numpy", "sortedcontainers"), "import bisect, copy, datetime, fractions, heapq, statistics, string")


def _score(response: str, ground_truth: Any, extra_info: Any, options: RewardOptions) -> dict[str, float]:
    try:
        tests = read_tests(ground_truth)
    except BadTests:
        return result(0.0, 0.0, failed=True)
    if not (sources := program_of(response, tests.functions, tests.starter)):
        return result(0.0, 0.0)
    program = "\n".join(sources)
    job: dict[str, Any] = {"sources": [customary_imports(program, tests.functions), *sources], "tests": tests.text}
    job |= {"tests_imports": customary_imports(f"{tests.starter}\n{tests.code}"), "all_tests": options.partial_credit}
    job["preload"] = ["numpy"] * bool(re.search(r"\b(?:numpy|np)\b", program))
    report = run_job(_TOOLKIT, job, options, tests.size)
    if report["idle"] == tests.size:  # they would pass any program
        return result(0.0, 0.0, failed=True)
    right, share = (
        float(report["passed"] == tests.size),
        (report["passed"] - report["idle"]) / (tests.size - report["idle"]),
    )
    return result(share if options.partial_credit else right, right, report["timed_out"])


def _gold_problem(ground_truth: Any, thorough: bool) -> str | None:
    try:
        read_tests(ground_truth)
    except BadTests as error:
        return str(error)
    return None


CODE = RewardSpec(
    "code",
    (),
    _score,
    _gold_problem,
    instruction=lambda prompt, _: "" if "```python\nYour code" in prompt else ASK_FOR_CODE,
    claims=are_tests,
    require_tools=lambda gold, options: require_sandbox(_TOOLKIT, options),
)
