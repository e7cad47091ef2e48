"""Holds the later rounds of groups that started together to a number of rollouts.

Each round's rollouts are shared evenly among the groups that ask for that round, so a grant follows from rewards alone.
A group waits only while the groups that are still running could change what it gets.
"""

from collections.abc import Iterable

MOST_BUDGETS = 3  # what later rounds may spend at once, as a multiple of brorl.grow.budget


class Ration:
    def __init__(self, uids: Iterable[str], rollouts: int) -> None:
        self._rollouts = rollouts
        self._grants: dict[str, list[int]] = {uid: [] for uid in uids}  # of each group's later rounds so far
        self._open = set(self._grants)
        self._asking: dict[str, int] = {}

    def ask(self, uid: str, size: int) -> None:
        self._asking[uid] = size

    def end(self, uid: str) -> None:
        self._open.remove(uid)

    def grants(self) -> list[tuple[str, int, bool]]:
        """The requests that can be answered now: the group, its rollouts, and whether it had asked for more.

        Only the earliest round that is not settled can be, since the next one shares what it leaves.
        """
        if not self._asking:
            return []
        number = min(len(self._grants[uid]) for uid in self._open)
        due = {uid for uid in self._open if len(self._grants[uid]) == number}
        takers = len(due) + sum(len(grants) > number for grants in self._grants.values())
        share = (self._rollouts - sum(sum(grants[:number]) for grants in self._grants.values())) // takers
        is_final = due <= self._asking.keys()
        answers = [
            (uid, min(size, share), share < size)
            for uid, size in self._asking.items()
            if uid in due and (is_final or size <= share)
        ]
        for uid, size, _ in answers:
            del self._asking[uid]
            self._grants[uid].append(size)
        return answers
