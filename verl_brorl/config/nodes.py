"""Runs a function on the nodes of the Ray cluster."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def live_nodes_with(*resources: str) -> list[dict[str, Any]]:
    """Returns the live nodes that have any of these resources, and none before Ray has started."""
    nodes = ray.nodes() if ray.is_initialized() else []
    return [node for node in nodes if node["Alive"] and any(map(node["Resources"].get, resources))]


def run_on_nodes(nodes: list[dict[str, Any]], function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Runs `function(*arguments)` once on each of these Ray nodes, and returns the results in their order."""
    task = ray.remote(num_cpus=0)(lambda: function(*arguments))
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    return ray.get([task.options(scheduling_strategy=place).remote() for place in places])
