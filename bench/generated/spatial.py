"""PostGIS: many timed points, fewer fixed sites and polygons, all gathered around towns."""

import math
import random

from bench.generated import analytic
from bench.generated.columns import Column
from bench.generated.draws import any_order, any_skew, ascending, log_integer, log_uniform, scaled, scattered
from bench.generated.schema import Schema, Template
from bench.generated.tables import Table, link, random_table, table_names
from bench.generated.workload import Workload

METRES_PER_DEGREE = 100_000


def shape(table: Table) -> str:
    return f"{table.name}_shape"


class Map(Workload):
    def __init__(self, rng: random.Random, scale: float) -> None:
        names, has_keys = table_names(rng), rng.random() < 0.7
        self.points, self.sites, self.zones = tables = [
            random_table(rng, names.pop(), scaled(log_integer(rng, low, high), scale), has_keys, widest=200)
            for low, high in [(200_000, 400_000), (2000, 60_000), (500, 20_000)]
        ]
        super().__init__(rng, tables, [link(rng, self.points, self.sites), link(rng, self.sites, self.zones)])
        west, south = rng.uniform(-120, 120), rng.uniform(-40, 35)
        self.towns = [(west + rng.uniform(0, 8), south + rng.uniform(0, 8)) for _ in range(log_integer(rng, 2, 60))]
        self.town_size, self.skew = log_uniform(rng, 0.1, 1.5), any_skew(rng)

        order = rng.choice([ascending(self.points.rows), scattered(rng)])
        self.time = self.points.add(Column(f"{self.points.name}_at", "timestamptz", self.points.rows, order))
        self.points.attributes.append(self.time)
        # A geography is either a column of its own or a cast, which needs an index on the expression.
        point = self.position(self.points)
        self.points.expressions[shape(self.points)] = f"{point}::geometry(Point, 4326)"
        self.globe = f"({shape(self.points)}::geography)"
        if rng.random() < 0.6:
            self.globe = f"{self.points.name}_globe"
            self.points.expressions[self.globe] = f"{point}::geography(Point, 4326)"
        self.sites.expressions[shape(self.sites)] = f"{self.position(self.sites)}::geometry(Point, 4326)"
        radius = f"{self.radius(log_uniform(rng, 0.3, 3) / self.zones.rows):.6f} * (0.3 + {scattered(rng)})"
        outline = f"ST_Buffer({self.position(self.zones)}, {radius}, {log_integer(rng, 1, 16)})"
        self.zones.expressions[shape(self.zones)] = f"{outline}::geometry(Polygon, 4326)"

    def position(self, table: Table) -> str:
        """SQL for a point in the square around a town."""
        town = f"1 + floor(power({any_order(self.rng, table.rows)}, {self.skew}) * {len(self.towns)})::int4"
        x, y = (
            f"('{{{','.join(f'{it:.5f}' for it in axis)}}}'::float8[])[{town}] "
            f"+ ({scattered(self.rng)} - 0.5) * {self.town_size:.5f}"
            for axis in zip(*self.towns, strict=True)
        )
        return f"ST_SetSRID(ST_MakePoint({x}, {y}), 4326)"

    def radius(self, share: float) -> float:
        """Degrees for a circle that holds about `share` of the points, if the towns are alike."""
        return self.town_size * math.sqrt(share * len(self.towns) / math.pi)

    def any_radius(self, table: Table, most_rows: float = math.inf) -> float:
        return self.radius(self.share(table, most_rows))

    def place(self, r: random.Random) -> tuple[float, float]:
        x, y = self.towns[int(r.random() ** self.skew * len(self.towns))]
        return x + r.uniform(-0.5, 0.5) * self.town_size, y + r.uniform(-0.5, 0.5) * self.town_size

    def point(self, r: random.Random) -> str:
        x, y = self.place(r)
        return f"ST_SetSRID(ST_MakePoint({x:.5f}, {y:.5f}), 4326)"

    def box(self, r: random.Random, radius: float) -> str:
        x, y = self.place(r)
        return f"ST_MakeEnvelope({x - radius:.5f}, {y - radius:.5f}, {x + radius:.5f}, {y + radius:.5f}, 4326)"

    def indexed(self, table: Table) -> str:
        self.candidates.using("gist", table, shape(table))
        self.candidates.using("spgist", table, shape(table), weight=2)
        self.candidates.using("brin", table, shape(table), weight=0.5)
        return shape(table)

    def indexed_globe(self) -> str:
        self.candidates.using("gist", self.points, self.globe)
        return self.globe

    def few(self, table: Table, most_rows: int) -> Template:
        """Without an index a spatial join compares all pairs, so its outer side has to be small."""
        share = self.share(table, most_rows)
        self.candidates.btree(table, [table.key])
        return lambda r: table.key.between(r, share)


def nearby(w: Map) -> Template:
    table = w.rng.choice([w.points, w.points, w.sites])
    column, radius, totals = w.indexed(table), w.any_radius(table), w.aggregates(table)
    return lambda r: f"SELECT {totals} FROM {table.name} WHERE ST_DWithin({column}, {w.point(r)}, {radius:.6f})"


def nearby_on_globe(w: Map) -> Template:
    column, metres = w.indexed_globe(), w.any_radius(w.points, 30_000) * METRES_PER_DEGREE
    return lambda r: (
        f"SELECT count(*) FROM {w.points.name} WHERE ST_DWithin({column}, {w.point(r)}::geography, {metres:.0f})"
    )


def viewport(w: Map) -> Template:
    table = w.rng.choice([w.points, w.points, w.sites, w.zones])
    column, radius, group = w.indexed(table), w.any_radius(table), w.category(table)
    test = w.rng.choice(["{} && {}", "ST_Intersects({}, {})"])
    return lambda r: (
        f"SELECT {group}, count(*) FROM {table.name} WHERE {test.format(column, w.box(r, radius))} GROUP BY 1"
    )


def in_polygon(w: Map) -> Template:
    column, radius, state = w.indexed(w.points), w.radius(w.share(w.points) ** 0.7), w.rare_state(w.points)
    w.candidates.using("gist", w.points, column, f"WHERE {state}", weight=5)
    return lambda r: (
        f"SELECT count(*) FROM {w.points.name} "
        f"WHERE {state} AND ST_Contains(ST_Buffer({w.point(r)}, {radius:.6f}), {column})"
    )


def enclosing_zones(w: Map) -> Template:
    column = w.indexed(w.zones)
    return lambda r: f"SELECT count(*) FROM {w.zones.name} WHERE ST_Contains({column}, {w.point(r)})"


def nearest(w: Map) -> Template:
    table, limit = w.rng.choice([w.points, w.points, w.sites, w.zones]), log_integer(w.rng, 1, 200)
    select, column = f"SELECT {table.key.name} FROM {table.name}", w.indexed(table)
    if w.rng.random() < 0.5:
        return lambda r: f"{select} ORDER BY {column} <-> {w.point(r)} LIMIT {limit}"
    where = w.where(table, w.share(table))
    return lambda r: f"{select} WHERE {where(r)} ORDER BY {column} <-> {w.point(r)} LIMIT {limit}"


def nearest_on_globe(w: Map) -> Template:
    column, limit = w.indexed_globe(), log_integer(w.rng, 1, 50)
    return lambda r: (
        f"SELECT {w.points.key.name} FROM {w.points.name} ORDER BY {column} <-> {w.point(r)}::geography LIMIT {limit}"
    )


def per_zone(w: Map) -> Template:
    inner, most_zones = w.rng.choice([(w.points, 6), (w.sites, 60)])
    on = f"{w.rng.choice(['ST_Contains', 'ST_Intersects'])}({w.indexed(w.zones)}, {w.indexed(inner)})"
    where, totals = w.few(w.zones, most_zones), w.aggregates(inner)
    return lambda r: (
        f"SELECT {w.zones.key.name}, {totals} FROM {w.zones.name} JOIN {inner.name} ON {on} WHERE {where(r)} GROUP BY 1"
    )


def around_sites(w: Map) -> Template:
    on = f"ST_DWithin({w.indexed(w.points)}, {w.indexed(w.sites)}, {w.any_radius(w.points, 5000):.6f})"
    where = w.few(w.sites, 6)
    return lambda r: f"SELECT count(*) FROM {w.sites.name} JOIN {w.points.name} ON {on} WHERE {where(r)}"


def nearest_each(w: Map) -> Template:
    outer, inner, most_rows = w.rng.choice([(w.points, w.sites, 60), (w.sites, w.points, 5), (w.sites, w.zones, 30)])
    distance, where = f"{w.indexed(inner)} <-> {shape(outer)}", w.few(outer, most_rows)
    limit = w.rng.choice([1, 3, 10])
    return lambda r: (
        f"SELECT avg(distance) FROM {outer.name}, LATERAL (SELECT {distance} AS distance FROM {inner.name} "
        f"ORDER BY 1 LIMIT {limit}) closest WHERE {where(r)}"
    )


def space_and_time(w: Map) -> Template:
    column, totals = w.indexed(w.points), w.aggregates(w.points)
    share = min(0.25, w.share(w.points) * 3)
    time_share = share ** w.rng.uniform(0.2, 0.8)
    radius = w.radius(share / time_share)
    w.candidates.btree(w.points, [w.time], weight=5)
    w.candidates.using("brin", w.points, w.time.name, weight=2)
    w.candidates.using("gist", w.points, f"{column}, {w.time.name}", weight=3)
    return lambda r: (
        f"SELECT {totals} FROM {w.points.name} WHERE {column} && {w.box(r, radius)} AND {w.time.between(r, time_share)}"
    )


def of_nearby_sites(w: Map) -> Template:
    on, column, radius = w.on(w.links[0]), w.indexed(w.sites), w.any_radius(w.sites)
    totals = w.aggregates(w.points)
    return lambda r: (
        f"SELECT {totals} FROM {w.sites.name} JOIN {w.points.name} ON {on} "
        f"WHERE ST_DWithin({column}, {w.point(r)}, {radius:.6f})"
    )


SHAPES = [
    *[nearby, viewport, nearest, per_zone, space_and_time] * 2,
    *[nearby_on_globe, in_polygon, enclosing_zones, nearest_on_globe, around_sites, nearest_each, of_nearby_sites],
    *[analytic.scan, analytic.few_groups, analytic.top_rows],
]


def spatial(rng: random.Random, scale: float = 1.0) -> Schema:
    return Map(rng, scale).schema(SHAPES, ["postgis", "btree_gist"])
