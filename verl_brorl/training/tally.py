"""What the models' passes add up to in one step, over all of its updates."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from verl_brorl.rows import Row


class Tally:
    def __init__(self) -> None:
        self.tokens = Counter[str]()  # by pass
        self.entropy = np.zeros(2)  # its weighted sum, and that of the tokens

    def add(self, name: str, rows: Iterable[Row], epochs: int = 1) -> None:
        """Each row's prompt is computed with it. Padding is left out, as it follows from the layout of the GPUs."""
        self.tokens[name] += epochs * sum(row.seq_len for row in rows if not row.is_padding)

    @property
    def token_entropy(self) -> float | None:
        total, tokens = self.entropy.tolist()
        return total / tokens if tokens else None

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {f"brorl/trained/tokens/{name}": count for name, count in self.tokens.items()}
        return metrics if self.token_entropy is None else metrics | {"brorl/token_entropy": self.token_entropy}
