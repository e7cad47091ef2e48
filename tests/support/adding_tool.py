"""A tool for verl's tool_agent, which `multi_turn.function_tool_path` names."""

import re

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.function_tool import function_tool


@function_tool
def add(a: int, b: int) -> str:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return f"sum={a + b}"


@ToolParser.register("always")
class AlwaysCalls(ToolParser):
    """A random model writes no call, so this `multi_turn.format` reads one into any text that does not say "done"."""

    async def extract_tool_calls(self, responses_ids, tools=None):
        is_done = "done" in self.tokenizer.decode(responses_ids)
        return "", [] if is_done else [FunctionCall(name="add", arguments='{"a": 20, "b": 22}')]


@ToolParser.register("hashes")
class BetweenHashes(ToolParser):
    """A call in the tiny model's characters, such as `##1+2##`, which it does not write by chance."""

    async def extract_tool_calls(self, responses_ids, tools=None):
        sums = re.findall(r"##(\d)\+(\d)##", self.tokenizer.decode(responses_ids))
        return "", [FunctionCall(name="add", arguments=f'{{"a": {a}, "b": {b}}}') for a, b in sums]
