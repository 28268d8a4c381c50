"""Columns. Each value is a rank mapped in order onto a type, so a filter's selectivity is known without a server."""

import random
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone

from bench.generated.draws import scattered

FIRST_DAY = date(2012, 1, 1)
FIRST_SECOND = 1_600_000_000
# Ranks are added to this before they become text, so that all have as many digits and sort in order.
TEXT_OFFSET = 10_000_000
WIDTHS = {
    "int4": 4,
    "int8": 8,
    "numeric": 7,
    "float8": 8,
    "date": 4,
    "timestamptz": 8,
    "text": 12,
    "char(12)": 13,
    "bool": 1,
}


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    distinct: int
    # This is SQL for a number in [0, 1), which decides the physical order.
    fraction: str
    skew: float = 1
    # This is SQL that holds for the rows where the column is NULL.
    null_when: str = ""

    @property
    def is_text(self) -> bool:
        return self.type in ("text", "char(12)")

    def rank(self, fraction: float) -> int:
        return min(self.distinct - 1, int(self.distinct * fraction**self.skew))

    def expression(self) -> str:
        skewed = self.fraction if self.skew == 1 else f"power({self.fraction}, {self.skew})"
        rank = f"floor({skewed} * {self.distinct})::int4"
        value = {
            "numeric": f"({rank} * 0.25)::numeric(12, 2)",
            "float8": f"{rank}::float8 / 8",
            "date": f"date '{FIRST_DAY}' + {rank}",
            "timestamptz": f"to_timestamp({FIRST_SECOND} + {rank} * 30)",
            "text": f"'{self.name[:3]}' || ({TEXT_OFFSET} + {rank})::text",
            "char(12)": f"({TEXT_OFFSET} + {rank})::char(12)",
            "bool": f"{rank} = 1",
        }.get(self.type, f"{rank}::{self.type}")
        return f"CASE WHEN {self.null_when} THEN NULL ELSE {value} END" if self.null_when else value

    def literal(self, rank: int) -> str:
        match self.type:
            case "numeric":
                return f"{rank / 4:.2f}"
            case "float8":
                return str(rank / 8)
            case "date":
                return f"date '{FIRST_DAY + timedelta(rank)}'"
            case "timestamptz":
                return f"timestamptz '{datetime.fromtimestamp(FIRST_SECOND + rank * 30, timezone.utc)}'"
            case "text":
                return f"'{self.name[:3]}{TEXT_OFFSET + rank}'"
            case "char(12)":
                return f"'{TEXT_OFFSET + rank}'"
            case "bool":
                return "true" if rank else "false"
        return str(rank)

    def any_value(self, rng: random.Random) -> str:
        """Every value is as likely, however many rows have it."""
        return self.literal(rng.randrange(self.distinct))

    def row_value(self, rng: random.Random) -> str:
        """The value of a random row, so common values come up often."""
        return self.literal(self.rank(rng.random()))

    def between(self, rng: random.Random, share: float) -> str:
        start = rng.uniform(0, 1 - share)
        return f"{self.name} BETWEEN {self.literal(self.rank(start))} AND {self.literal(self.rank(start + share))}"


def some_nulls(rng: random.Random) -> str:
    return f"{scattered(rng)} < {rng.choice([0.01, 0.1, 0.4])}" if rng.random() < 0.15 else ""
