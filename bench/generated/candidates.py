"""Collects the indexes that statements could use, and picks a mix that is quick enough to build."""

import random
from dataclasses import dataclass

from bench.generated.columns import Column
from bench.generated.tables import Table, names

FEWEST, MOST = 14, 20
BUILD_SECONDS = 20
# These are rough build times, in microseconds per row.
BUILD_TIMES = {"btree": 0.5, "brin": 0.2, "gist": 6, "spgist": 5, "gin": 6}


@dataclass
class Candidate:
    seconds: float
    weight: float = 0


class Candidates:
    def __init__(self) -> None:
        self.offered: dict[str, Candidate] = {}

    def offer(self, table: Table, definition: str, microseconds: float, weight: float) -> None:
        statement = f"CREATE INDEX ON {table.name} {definition}"
        candidate = self.offered.setdefault(statement, Candidate(table.rows * microseconds / 1e6))
        # An index on a small table seldom changes a statement's time.
        candidate.weight += weight * table.rows**0.3

    def btree(self, table: Table, keys: list[Column], suffix: str = "", weight: float = 1) -> None:
        keys = list(dict.fromkeys(keys))
        if [it.name for it in keys] == table.primary_key[: len(keys)]:
            return
        slowness = (1 + len(keys)) / 2 * (3 if any(it.is_text for it in keys) else 1)
        self.offer(table, f"({names(keys)}) {suffix}".strip(), BUILD_TIMES["btree"] * slowness, weight)

    def using(self, method: str, table: Table, keys: str, suffix: str = "", weight: float = 20) -> None:
        """The default weight is high, since no B-tree can stand in for such an index."""
        self.offer(table, f"USING {method} ({keys}) {suffix}".strip(), BUILD_TIMES[method], weight)

    def pick(self, rng: random.Random) -> list[str]:
        # Sorting by exponential draws samples by weight without replacement.
        order = sorted(self.offered, key=lambda it: rng.expovariate(self.offered[it].weight))
        count = rng.randint(FEWEST, MOST)
        picked: list[str] = []
        seconds = 0.0
        for statement in order:
            if len(picked) < count and seconds + self.offered[statement].seconds <= BUILD_SECONDS:
                picked.append(statement)
                seconds += self.offered[statement].seconds
        cheapest = sorted((it for it in order if it not in picked), key=lambda it: self.offered[it].seconds)
        return picked + cheapest[: max(0, FEWEST - len(picked))]
