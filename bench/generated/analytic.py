"""Reporting statements over any set of linked tables."""

import math

from bench.generated.schema import Template
from bench.generated.tables import Table, names
from bench.generated.workload import Workload

# Statements that sort or hash all their input get about this many rows at most, to stay quick.
SORTED_ROWS = 200_000


def joined(w: Workload, most_tables: int, most_rows: float = math.inf) -> tuple[list[Table], Template]:
    """The tables and "FROM .. WHERE ..". Joins only go from child to parent, so none outgrows the first table."""
    tables = [w.large_link().child]
    source = tables[0].name
    for _ in range(w.rng.randint(1, most_tables - 1)):
        if links := [it for it in w.links if it.child in tables and it.parent not in tables]:
            link = w.rng.choice(links)
            tables.append(link.parent)
            source += f" JOIN {link.parent.name} ON {w.on(link)}"
    filtered = w.rng.sample(tables, w.rng.randint(1, min(3, len(tables))))
    share = max(w.share(tables[0], most_rows), 10 ** len(filtered) / 10 / tables[0].rows)
    tests = [w.where(it, min(0.5, share ** (1 / len(filtered)))) for it in filtered]
    return tables, lambda r: f"FROM {source} WHERE {' AND '.join(test(r) for test in tests)}"


def scan(w: Workload) -> Template:
    table = w.large_table()
    totals, where = w.aggregates(table), w.where(table, w.share(table))
    return lambda r: f"SELECT {totals} FROM {table.name} WHERE {where(r)}"


def join_total(w: Workload) -> Template:
    tables, source = joined(w, 6)
    totals = w.aggregates(tables[0])
    return lambda r: f"SELECT {totals} {source(r)}"


def few_groups(w: Workload) -> Template:
    tables, source = joined(w, 6)
    group, totals = w.category(w.rng.choice(tables)), w.aggregates(tables[0])
    return lambda r: f"SELECT {group}, {totals} {source(r)} GROUP BY 1 ORDER BY 1"


def many_groups(w: Workload) -> Template:
    tables, source = joined(w, 4, SORTED_ROWS)
    group = f"{max(tables[1:], key=lambda it: it.rows).key.name}, {w.rng.choice(tables[0].attributes).name}"
    value = w.measure(tables[0])
    return lambda r: f"SELECT {group}, sum({value}) {source(r)} GROUP BY 1, 2 ORDER BY 3 DESC LIMIT 25"


def having(w: Workload) -> Template:
    link = w.large_link()
    w.on(link)
    child = link.child
    where, value = w.where(child, w.rng.uniform(0.1, 1) * min(0.5, 2 * SORTED_ROWS / child.rows)), w.measure(child)
    return lambda r: (
        f"SELECT count(*), max(total) FROM (SELECT sum({value}) AS total FROM {child.name} WHERE {where(r)} "
        f"GROUP BY {names(link.references)} HAVING count(*) >= {r.randint(1, 2)}) frequent"
    )


def count_distinct(w: Workload) -> Template:
    tables, source = joined(w, 3, SORTED_ROWS)
    group, counted = w.category(tables[-1]), w.rng.choice(tables[0].attributes).name
    return lambda r: f"SELECT {group}, count(DISTINCT {counted}) {source(r)} GROUP BY 1"


def rollup(w: Workload) -> Template:
    tables, source = joined(w, 4, SORTED_ROWS)
    groups, totals = f"{w.category(tables[-1])}, {w.category(tables[0])}", w.aggregates(tables[0])
    return lambda r: f"SELECT {groups}, {totals} {source(r)} GROUP BY ROLLUP ({groups}) ORDER BY 1, 2 LIMIT 100"


def window(w: Workload) -> Template:
    tables, source = joined(w, 3, SORTED_ROWS)
    value = w.measure(tables[0])
    call = w.rng.choice(["rank()", "row_number()", f"sum({value})", f"lag({value}, 1, {value})"])
    over = f"PARTITION BY {w.rng.choice(tables[-1].attributes).name} ORDER BY {w.rng.choice(tables[0].attributes).name}"
    return lambda r: f"SELECT max(running) FROM (SELECT {call} OVER ({over}) AS running {source(r)}) windowed"


def top_rows(w: Workload) -> Template:
    tables, source = joined(w, 4)
    first, column = tables[0], w.rng.choice(tables[0].attributes)
    w.candidates.btree(first, [column])
    order = w.rng.choice([column.name, f"{column.name} DESC", tables[-1].note])
    limit = w.rng.choice([1, 10, 100])
    return lambda r: f"SELECT {first.key.name}, {tables[-1].note} {source(r)} ORDER BY {order} LIMIT {limit}"


def full_sort(w: Workload) -> Template:
    table = w.large_table()
    where = w.where(table, w.rng.uniform(0.02, 1) * min(0.5, SORTED_ROWS / table.rows))
    order = w.rng.choice([table.note, *(it.name for it in table.attributes)])
    return lambda r: f"SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY {order}) FROM {table.name} WHERE {where(r)}"


def exists(w: Workload, test: str = "EXISTS") -> Template:
    link = w.large_link()
    parent, child, on = link.parent, link.child, w.on(link)
    share = w.share(parent)
    outer = w.where(parent, share)
    inner = w.where(child, min(0.5, max(w.share(child), 3 / (share * child.rows))))
    totals = w.aggregates(parent)
    return lambda r: (
        f"SELECT {totals} FROM {parent.name} WHERE {outer(r)} "
        f"AND {test} (SELECT FROM {child.name} WHERE {on} AND {inner(r)})"
    )


def not_exists(w: Workload) -> Template:
    return exists(w, "NOT EXISTS")


def siblings(w: Workload) -> Template:
    link = w.large_link()
    w.on(link)
    child, reference = link.child, link.references[0].name
    where, value = w.where(child, w.share(child, 20_000)), w.measure(child)
    test, operator = w.rng.choice(["EXISTS", "NOT EXISTS"]), w.rng.choice(["<>", ">", "<"])
    return lambda r: (
        f"SELECT count(*) FROM {child.name} a WHERE {where(r)} AND {test} (SELECT FROM {child.name} b "
        f"WHERE b.{reference} = a.{reference} AND b.{value} {operator} a.{value})"
    )


def in_subquery(w: Workload) -> Template:
    link = w.large_link()
    w.on(link)
    sides = [(link.child, link.references), (link.parent, link.keys)]
    (outer, outer_keys), (inner, inner_keys) = w.rng.sample(sides, 2)
    where, totals = w.where(inner, w.share(inner)), w.aggregates(outer)
    return lambda r: (
        f"SELECT {totals} FROM {outer.name} WHERE ({names(outer_keys)}) IN "
        f"(SELECT {names(inner_keys)} FROM {inner.name} WHERE {where(r)})"
    )


def correlated(w: Workload) -> Template:
    """Without an index each outer row scans the child, so there are few of them."""
    link = w.large_link()
    parent, child = link.parent, link.child
    where, limit = w.where(parent, w.share(parent, 200)), w.rng.choice([2, 5, 20])
    value = f"(SELECT {w.rng.choice(['avg', 'max', 'sum'])}({w.measure(child)}) FROM {child.name} WHERE {w.on(link)})"
    return lambda r: f"SELECT {parent.key.name}, {value} FROM {parent.name} WHERE {where(r)} LIMIT {limit}"


def above_average(w: Workload) -> Template:
    link = w.large_link()
    w.on(link)
    child, reference = link.child, link.references[0].name
    where, value = w.where(child, w.share(child, 30)), w.measure(child)
    return lambda r: (
        f"SELECT count(*) FROM {child.name} a WHERE {where(r)} AND a.{value} >= "
        f"(SELECT avg(b.{value}) FROM {child.name} b WHERE b.{reference} = a.{reference})"
    )


def left_join(w: Workload) -> Template:
    link = w.large_link()
    parent, child, on = link.parent, link.child, w.on(link)
    outer, inner = w.where(parent, w.share(parent)), w.where(child, w.share(child) ** 0.5 / 2)
    group = w.category(parent)
    return lambda r: (
        f"SELECT {group}, count(*), count({child.key.name}) FROM {parent.name} "
        f"LEFT JOIN {child.name} ON {on} AND {inner(r)} WHERE {outer(r)} GROUP BY 1"
    )


def shared_cte(w: Workload) -> Template:
    tables, source = joined(w, 3, SORTED_ROWS)
    group, value = tables[1].key.name, w.measure(tables[0])
    return lambda r: (
        f"WITH totals AS (SELECT {group}, sum({value}) AS total {source(r)} GROUP BY 1) "
        "SELECT count(*), min(total) FROM totals WHERE total >= (SELECT avg(total) FROM totals)"
    )


def union_all(w: Workload) -> Template:
    def branch() -> Template:
        tables, source = joined(w, 2, SORTED_ROWS)
        columns = f"{w.category(tables[-1])}::text AS label, {w.measure(tables[0])} AS amount"
        return lambda r: f"SELECT {columns} {source(r)}"

    first, second = branch(), branch()
    return lambda r: f"SELECT label, sum(amount) FROM ({first(r)} UNION ALL {second(r)}) merged GROUP BY 1"


def either_side(w: Workload) -> Template:
    """An OR across two tables can only be tested after the join."""
    link = w.large_link()
    parent, child, on = link.parent, link.child, w.on(link)
    a, b = w.where(parent, w.share(parent)), w.where(child, w.share(child))
    where = w.where(child, w.share(child) ** 0.3 / 2)
    return lambda r: (
        f"SELECT count(*) FROM {child.name} JOIN {parent.name} ON {on} WHERE {where(r)} AND ({a(r)} OR {b(r)})"
    )


# Plain joins are listed twice because real reports are mostly those.
SHAPES = [
    *[scan, join_total, few_groups] * 2,
    *[many_groups, having, count_distinct, rollup, window, top_rows, full_sort, exists, not_exists, siblings],
    *[in_subquery, correlated, above_average, left_join, shared_cte, union_all, either_side],
]
