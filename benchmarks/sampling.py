"""Dynamic sampling on simulated groups: the plugin's planner, and verl's own buffer.

The servers run 32 groups at once, in the order of their start. A group's time is log-normal, and dropped groups take
half as long, as all-right ones do. The plugin is told nothing of the share that will be kept.
"""

import heapq
from statistics import fmean

import numpy as np
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from verl_brorl.methods.prorl import KeepRate, groups_needed

WANTED, KEPT_SHARE, GROUPS_AT_ONCE = 128, 0.62, 32


class Servers:
    def __init__(self, rng):
        self.rng, self.now, self.rounds = rng, 0.0, 0
        self.free_at, self.groups = [0.0] * GROUPS_AT_ONCE, []

    def start(self, count):
        self.rounds += 1
        for _ in range(count):
            kept = bool(self.rng.random() < KEPT_SHARE)
            end = max(self.now, self.free_at[0]) + self.rng.lognormal(0, 0.5) * (1 if kept else 0.5)
            heapq.heapreplace(self.free_at, end)
            self.groups.append((end, kept))

    def advance(self):
        self.now = min(end for end, _ in self.groups if end > self.now)

    def verdicts(self):
        return [kept if end <= self.now else None for end, kept in self.groups]


def plugin_step(servers, keep_rate):
    while True:
        verdicts = servers.verdicts()
        needed = groups_needed(verdicts, WANTED)
        if needed and None not in verdicts[:needed]:
            return keep_rate.update(verdicts[:needed])
        if not needed and (count := keep_rate.groups_to_start(verdicts, WANTED)):
            servers.start(count)
        servers.advance()


class _SimulatedBuffer(ReplayBuffer):
    """verl's `sample`, with the simulation in place of TransferQueue."""

    def __init__(self, servers):
        options = {"filter_groups_metric": "acc", "train_batch_size": WANTED, "gen_batch_size": 1}
        super().__init__("sync", {}, 8, "drop", {}, refill_fn=servers.start, **options)
        self.servers, self.cleared = servers, set()

    def _sync_metadata_from_transfer_queue(self):
        self.live = {str(n): verdict for n, verdict in enumerate(self.servers.verdicts()) if str(n) not in self.cleared}
        self.running_keys["train"] = {uid for uid, verdict in self.live.items() if verdict is None}
        self.finished_keys["train"] = self.live.keys() - self.running_keys["train"]
        self.partitions["train"] = dict.fromkeys(self.finished_keys["train"])

    def _dapo_filtered_keys(self, partition_id):
        return {uid for uid, verdict in self.live.items() if verdict is False}, {}

    def _clear_groups(self, partition_id, uids):
        self.cleared |= uids

    def _wait_for_next_poll(self, partition_id, last_debug_time):
        self.servers.advance()

    def _materialize_batch(self, *arguments):
        return None


def stock_step(servers):
    servers.start(WANTED)
    _SimulatedBuffer(servers).sample(global_steps=1, partition_id="train", batch_size=WANTED)


def simulate(steps=300):
    rng, running = np.random.default_rng(0), KeepRate()
    arms = {
        "stock": stock_step,
        "plugin, first step": lambda servers: plugin_step(servers, KeepRate()),
        "plugin, later steps": lambda servers: plugin_step(servers, running),
    }
    results = {}
    for name, step in arms.items():
        runs = [Servers(rng) for _ in range(steps)]
        for servers in runs:
            step(servers)
        results[name] = fmean(len(servers.groups) for servers in runs), fmean(servers.rounds for servers in runs)
    return results
