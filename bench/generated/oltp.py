"""An application's tables, with primary keys and short statements."""

import random

from bench.generated.draws import log_integer, scaled
from bench.generated.schema import Schema, Template
from bench.generated.tables import link, random_table, table_names
from bench.generated.workload import Workload


def by_key(w: Workload) -> Template:
    table, count = w.large_table(), w.rng.choice([1, 1, 5, 50])
    return lambda r: (
        f"SELECT * FROM {table.name} WHERE {table.key.name} "
        f"IN ({', '.join(table.key.any_value(r) for _ in range(count))})"
    )


def look_up(w: Workload) -> Template:
    table = w.large_table()
    where = w.where(table, w.share(table, 100))
    return lambda r: f"SELECT * FROM {table.name} WHERE {where(r)} LIMIT 200"


def short_range(w: Workload) -> Template:
    table = w.large_table()
    where, totals = w.where(table, w.share(table, 20_000)), w.aggregates(table)
    return lambda r: f"SELECT {totals} FROM {table.name} WHERE {where(r)}"


def first_page(w: Workload) -> Template:
    table = w.large_table()
    column = w.rng.choice(table.attributes)
    w.candidates.btree(table, [column])
    page = f"{w.rng.choice(['ASC', 'DESC'])} LIMIT {w.rng.choice([1, 20, 100])}"
    last_offset = w.rng.choice([1, 100, 2000])
    return lambda r: f"SELECT * FROM {table.name} ORDER BY {column.name} {page} OFFSET {r.randrange(last_offset)}"


def filtered_page(w: Workload) -> Template:
    table = w.large_table()
    column, where = w.rng.choice([table.key, *table.attributes]), w.where(table, w.share(table))
    w.candidates.btree(table, [column])
    limit = w.rng.choice([1, 10, 50])
    return lambda r: f"SELECT * FROM {table.name} WHERE {where(r)} ORDER BY {column.name} DESC LIMIT {limit}"


def work_queue(w: Workload) -> Template:
    table = w.large_table()
    column, state = w.rng.choice(table.measures), w.rare_state(table)
    w.candidates.btree(table, [column], f"WHERE {state}", weight=2)
    w.candidates.btree(table, [table.state, column])
    return lambda r: (
        f"SELECT {table.key.name} FROM {table.name} WHERE {state} AND {column.name} >= {column.row_value(r)} "
        f"ORDER BY {column.name} LIMIT 10"
    )


def latest_children(w: Workload) -> Template:
    owner = w.large_link()
    child, reference, order = owner.child, owner.references[0], w.rng.choice(owner.child.attributes)
    w.candidates.btree(child, [reference, order], weight=2)
    w.candidates.btree(child, [order, reference])
    w.on(owner)
    return lambda r: (
        f"SELECT * FROM {child.name} WHERE {reference.name} = {reference.row_value(r)} "
        f"ORDER BY {order.name} DESC LIMIT 20"
    )


def children_of_many(w: Workload) -> Template:
    owner, count = w.large_link(), log_integer(w.rng, 3, 100)
    w.on(owner)
    reference, totals = owner.references[0], w.aggregates(owner.child)
    return lambda r: (
        f"SELECT {reference.name}, {totals} FROM {owner.child.name} WHERE {reference.name} "
        f"IN ({', '.join(reference.any_value(r) for _ in range(count))}) GROUP BY 1"
    )


def extremes(w: Workload) -> Template:
    table = w.large_table()
    column, group = w.rng.choice(table.measures), w.rng.choice(table.attributes[2:])
    select = f"SELECT min({column.name}), max({column.name}) FROM {table.name}"
    w.candidates.btree(table, [column])
    if w.rng.random() < 0.3:
        return lambda r: f"{select} WHERE {column.name} <= {column.row_value(r)}"
    w.candidates.btree(table, [group, column], weight=2)
    return lambda r: f"{select} WHERE {group.name} = {group.row_value(r)}"


def small_join(w: Workload) -> Template:
    first = w.large_link()
    source = f"{first.child.name} JOIN {first.parent.name} ON {w.on(first)}"
    further = [it for it in w.links if it.child in (first.child, first.parent) and it.parent is not first.parent]
    if further and w.rng.random() < 0.6:
        second = w.rng.choice(further)
        source += f" LEFT JOIN {second.parent.name} ON {w.on(second)}"
    filtered = w.rng.choice([first.child, first.parent])
    where = w.where(filtered, w.share(filtered, 300))
    return lambda r: f"SELECT * FROM {source} WHERE {where(r)} ORDER BY {first.child.key.name} LIMIT 50"


def has_children(w: Workload) -> Template:
    owner = w.large_link()
    parent, on, state = owner.parent, w.on(owner), w.rare_state(owner.child)
    w.candidates.btree(owner.child, owner.references, f"WHERE {state}")
    share = w.share(parent, 100)
    return lambda r: (
        f"SELECT count(*) FROM {parent.name} WHERE {parent.key.between(r, share)} "
        f"AND EXISTS (SELECT FROM {owner.child.name} WHERE {on} AND {state})"
    )


SHAPES = [
    *[look_up, short_range, filtered_page, latest_children, small_join] * 2,
    *[by_key, first_page, work_queue, children_of_many, extremes, has_children],
]


def oltp(rng: random.Random, scale: float = 1.0) -> Schema:
    names, largest = table_names(rng), log_integer(rng, 200_000, 800_000)
    sizes = [*(log_integer(rng, 2000, largest / 2) for _ in range(rng.randint(2, 5))), largest]
    tables = [random_table(rng, names.pop(), scaled(it, scale), has_key=True) for it in sorted(sizes)]
    links = [
        link(rng, child, parent)
        for number, child in enumerate(tables)
        for parent in rng.sample(tables[:number], min(number, rng.randint(1, 2)))
    ]
    return Workload(rng, tables, links).schema(SHAPES)
