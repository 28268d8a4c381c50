"""Random numbers, drawn here or computed by the server from the row number `g`."""

import math
import random


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def log_integer(rng: random.Random, low: float, high: float) -> int:
    return round(log_uniform(rng, low, high))


def scaled(rows: float, scale: float) -> int:
    return max(10, round(rows * scale))


def scattered(rng: random.Random, source: str = "g") -> str:
    """SQL for a fraction in [0, 1). It is a hash, so a column that repeats it is correlated with the first."""
    return f"((hashint4extended({source}, {rng.randrange(1, 2**31)}) & 1073741823)::float8 / 1073741824)"


def ascending(rows: int) -> str:
    return f"((g - 1)::float8 / {rows})"


def any_order(rng: random.Random, rows: int) -> str:
    """SQL for a fraction that is sorted, clumped in runs or scattered over the table."""
    run = log_integer(rng, 3, max(3, min(500, rows // 2000)))
    return rng.choices([ascending(rows), scattered(rng, f"g / {run}"), scattered(rng)], [1, 1, 3])[0]


def any_skew(rng: random.Random) -> float:
    """A power for a uniform fraction. At 1 it stays uniform, and at 5 it is close to Zipf's law."""
    return rng.choice([1, 1, 1, 1.5, 2, 3, 5])
