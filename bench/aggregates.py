"""Random aggregate queries on the public data sets, and the ways of answering them that are compared."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from harness.cluster import Connection

CONFIDENCES = [0.8, 0.85, 0.9, 0.95]
# A group and an aggregate's place. An answer has an estimate and the ends of its interval at each confidence.
Cell = tuple[object, int]
Answer = dict[Cell, list[tuple[float, float, float]]]


@dataclass(frozen=True)
class Data:
    table: str
    columns: list[str]
    group_by: list[str]
    ranges: list[str]
    categories: list[str]
    values: list[str]
    point: str | None = None


DATA = {
    "beijing_pm25": Data(
        "air",
        ["month", "hour", "pm25", "dew_point", "temperature", "pressure", "wind_speed"],
        ["wind", "year"],
        ranges=["month", "hour", "pm25", "dew_point", "temperature", "pressure", "wind_speed"],
        categories=["wind", "year", "month"],
        values=["pm25", "temperature", "pressure", "wind_speed"],
    ),
    "nyc_uber_pickups": Data(
        "pickups",
        ["pickup_time", "place"],
        ["base"],
        ranges=["pickup_time", "date_part('hour', pickup_time)"],
        categories=["base", "date_part('dow', pickup_time)"],
        values=["ST_Y(place::geometry)", "date_part('hour', pickup_time)"],
        point="place::geometry",
    ),
    "sf_cab_points": Data(
        "fixes",
        ["cab_id", "seen_at", "geom"],
        ["occupied"],
        ranges=["seen_at", "cab_id"],
        categories=["occupied", "date_part('day', seen_at)"],
        values=["ST_X(geom)", "occupied::int", "cab_id"],
        point="geom",
    ),
}


@dataclass(frozen=True)
class Query:
    where: str
    value: str
    group: str | None

    def sql(self, source: str, outputs: str = "count(*), sum({0}), avg({0})") -> str:
        grouping = " GROUP BY 1" if self.group else ""
        head = f"{self.group}, " if self.group else ""
        return f"SELECT {head}{outputs.format(self.value)} FROM {source} WHERE {self.where}{grouping}"

    def by_group(self, connection: Connection, sql: str) -> dict[object, list[float | None]]:
        rows = [row if self.group else (None, *row) for row in connection.execute(sql)]
        return {key: [None if value is None else float(value) for value in values] for key, *values in rows}


@dataclass
class Tally:
    """A group that an answer lacks counts as missed."""

    held: dict[tuple[bool, float], list[bool]] = field(default_factory=dict)
    errors: list[float] = field(default_factory=list)
    half_widths: list[float] = field(default_factory=list)
    """At confidence 0.9, for filters that keep 5% of the rows. So are `sources`."""
    sources: list[str] = field(default_factory=list)
    ms: list[float] = field(default_factory=list)

    def add(self, query: Query, truth: dict[Cell, float], answer: Answer, is_broad: bool) -> None:
        for cell, true in truth.items():
            intervals = answer.get(cell, [(0, math.inf, -math.inf)] * len(CONFIDENCES))
            for confidence, (_, low, high) in zip(CONFIDENCES, intervals, strict=True):
                rounding = 1e-9 * abs(true)
                self.held.setdefault((bool(query.group), confidence), []).append(
                    low - rounding <= true <= high + rounding
                )
            if true:
                estimate, low, high = intervals[CONFIDENCES.index(0.9)]
                self.errors.append(abs(estimate / true - 1))
                self.half_widths += [abs((high - low) / 2 / true)] * is_broad

    def __str__(self) -> str:
        ncic = [f"{statistics.mean(held) / confidence:.2f}" for (_, confidence), held in sorted(self.held.items())]
        from_model = f"  from the model {self.sources.count('model') / len(self.sources):.0%}" if self.sources else ""
        return (
            f"NCIC plain {' '.join(ncic[:4])}, grouped {' '.join(ncic[4:])}  error {statistics.median(self.errors):.2%}"
            f"  half-width {statistics.median(self.half_widths):.2%}  {statistics.median(self.ms):.1f} ms{from_model}"
        )


def random_queries(connection: Connection, data: Data, count: int) -> list[Query]:
    """One to three conditions, on values that rows have. Half of the queries are grouped."""
    dice, corners = Random(count), [f"ST_X({data.point})", f"ST_Y({data.point})"] if data.point else []
    pick = "SELECT quote_literal({0}) FROM {1} WHERE {0} IS NOT NULL AND hashtext(ctid::text) % 97 = 0 ORDER BY {0}"
    seen = {
        it: [row[0] for row in connection.execute(pick.format(it, data.table))]
        for it in data.ranges + data.categories + corners
    }

    def ends(expression: str) -> list[str]:
        return [seen[expression][at] for at in sorted(dice.sample(range(len(seen[expression])), 2))]

    def condition() -> str:
        ranged, category = dice.choice(data.ranges), dice.choice(data.categories)
        kinds = [
            "{} BETWEEN {} AND {}".format(ranged, *ends(ranged)),
            f"{ranged} {dice.choice(['<=', '>='])} {dice.choice(seen[ranged])}",
            f"{category} = {dice.choice(seen[category])}",
            f"{category} IN ({', '.join(dice.choices(seen[category], k=3))})",
        ]
        if corners:
            (west, east), (south, north) = map(ends, corners)
            kinds += [f"{data.point} && ST_MakeEnvelope({west}, {south}, {east}, {north}, 4326)"] * 2
        return dice.choice(kinds)

    def where() -> str:
        more = [f" {dice.choice(['AND', 'AND', 'OR'])} {condition()}" for _ in range(dice.randrange(3))]
        return condition() + "".join(more)

    return [
        Query(where(), dice.choice(data.values), dice.choice(data.group_by) if n % 2 else None) for n in range(count)
    ]


def exact(connection: Connection, query: Query, table: str) -> dict[Cell, float]:
    found = query.by_group(connection, query.sql(table))
    return {(key, at): value for key, values in found.items() for at, value in enumerate(values) if value is not None}


def by_stis(connection: Connection, query: Query, table: str, tally: Tally, is_broad: bool) -> Answer:
    answer: Answer = {}
    for confidence in CONFIDENCES:
        start = time.perf_counter()
        rows = connection.execute("SELECT * FROM stis_approx(%s, %s)", [query.sql(table), confidence]).fetchall()
        tally.ms.append((time.perf_counter() - start) * 1000)
        for number, (groups, _, estimate, low, high, _) in enumerate(rows):
            if estimate is not None:
                answer.setdefault((next(iter(groups.values()), None), number % 3), []).append((estimate, low, high))
    tally.sources += [rows[0][-1] if rows else "none"] * is_broad
    return {cell: intervals for cell, intervals in answer.items() if len(intervals) == len(CONFIDENCES)}


def by_sample(source: str, share: float) -> Callable[[Connection, Query, str, Tally, bool], Answer]:
    """With the textbook intervals for rows that are each drawn with that chance."""

    def answer(connection: Connection, query: Query, _: str, tally: Tally, __: bool) -> Answer:
        start = time.perf_counter()
        found = query.by_group(connection, query.sql(source, "count(*), count({0}), avg({0}), var_pop({0})"))
        tally.ms.append((time.perf_counter() - start) * 1000)
        moments: dict[Cell, tuple[float, float]] = {}
        for key, (rows, count, mean, variance) in found.items():
            moments[key, 0] = (rows or 0) / share, (rows or 0) / share**2
            if count and mean is not None and variance is not None:
                moments[key, 1] = count * mean / share, count * (variance + mean**2) / share**2
                moments[key, 2] = mean, variance / count
        reaches = [statistics.NormalDist().inv_cdf(0.5 + it / 2) * math.sqrt(1 - share) for it in CONFIDENCES]
        return {
            cell: [(it, it - z * math.sqrt(variance), it + z * math.sqrt(variance)) for z in reaches]
            for cell, (it, variance) in moments.items()
        }

    return answer
