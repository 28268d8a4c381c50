"""Synthetic databases with workloads, as unlike each other as possible, for training and judging plan time models."""

import random
from collections.abc import Callable

from bench.generated.chain import chain
from bench.generated.events import events
from bench.generated.oltp import oltp
from bench.generated.schema import Schema
from bench.generated.spatial import spatial
from bench.generated.star import star

__all__ = ["FAMILIES", "Schema", "generate"]

_SCALABLE = {"star": star, "chain": chain, "oltp": oltp, "spatial": spatial, "events": events}
FAMILIES: dict[str, Callable[[random.Random], Schema]] = dict(_SCALABLE)


def generate(family: str, seed: int, scale: float = 1.0) -> Schema:
    """The same arguments give the same database. A `scale` below 1 shrinks its tables, for quick checks."""
    return _SCALABLE[family](random.Random(f"{family} {seed}"), scale)
