"""A reward that asks the judge at TEST_JUDGE, and raises if that turns it away."""

import asyncio
import os


async def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(os.environ["TEST_JUDGE"]))
    reply = await reader.read()
    writer.close()
    if reply != b"ok":
        raise ConnectionError("429: too many requests")
    return float(ground_truth in solution_str)
