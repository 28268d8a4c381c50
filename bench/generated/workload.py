"""The parts that statements are made of. Each part also offers the indexes that could serve it."""

import math
import random
from collections.abc import Callable, Sequence
from typing import TypeVar

from bench.generated.candidates import Candidates
from bench.generated.columns import Column
from bench.generated.draws import log_uniform
from bench.generated.schema import Schema, Template
from bench.generated.tables import Link, Table, setup_sql

Self = TypeVar("Self", bound="Workload")


def comparison(rng: random.Random, column: Column, share: float) -> Template:
    """A test that about `share` of the rows pass, or one value's rows if those are more."""
    values = round(share * column.distinct)
    if values <= 1 or column.type == "bool":
        value = rng.choice([column.any_value, column.row_value])
        return lambda r: f"{column.name} = {value(r)}"
    if values <= 20 and rng.random() < 0.6:
        return lambda r: f"{column.name} IN ({', '.join(column.any_value(r) for _ in range(values))})"
    if rng.random() < 0.25:
        return lambda r: f"{column.name} >= {column.literal(column.rank(1 - share * r.uniform(0.6, 1.4)))}"
    return lambda r: column.between(r, share)


class Workload:
    """`rng` decides the shape of statements. The generator `r` that a template is given decides its constants."""

    def __init__(self, rng: random.Random, tables: list[Table], links: list[Link]) -> None:
        self.rng, self.tables, self.links = rng, tables, links
        self.candidates = Candidates()

    def share(self, table: Table, most_rows: float = math.inf) -> float:
        """A selectivity between a row or two and half the table."""
        return log_uniform(self.rng, 2 / table.rows, min(0.5, most_rows / table.rows))

    def large_table(self) -> Table:
        return self.rng.choices(self.tables, [it.rows for it in self.tables])[0]

    def large_link(self) -> Link:
        """One with many children and many parents is likeliest."""
        return self.rng.choices(self.links, [it.child.rows * it.parent.rows**0.5 for it in self.links])[0]

    def measure(self, table: Table) -> str:
        return self.rng.choice(table.measures).name

    def category(self, table: Table) -> str:
        """A column with few values."""
        return self.rng.choice([it for it in [table.state, *table.attributes] if it.distinct <= 60]).name

    def aggregates(self, table: Table) -> str:
        a, b = (it.name for it in table.measures)
        choices = [
            "count(*)",
            f"sum({a})",
            f"avg({b})",
            f"min({b})",
            f"max({a})",
            f"sum({a} * 1.07 - {b} / 3.0)",
            f"stddev({a})",
            f"sum(CASE WHEN {a} > {b} THEN {a} ELSE 0 END)",
            f"max(length({table.note}))",
        ]
        return ", ".join(self.rng.sample(choices, self.rng.choice([1, 1, 2, 3, 5])))

    def rare_state(self, table: Table) -> str:
        return f"{table.state.name} = {table.state.literal(table.state.distinct - 1)}"

    def selective_column(self, table: Table, share: float) -> Column:
        fitting = [it for it in table.attributes if it.distinct * share >= 0.5]
        return self.rng.choice(fitting or [max(table.attributes, key=lambda it: it.distinct)])

    def where(self, table: Table, share: float) -> Template:
        """One or two tests that about `share` of the rows pass."""
        rng, offer = self.rng, self.candidates.btree
        form = rng.choice(["one", "one", "one", "and", "and", "or", "state"])
        if form == "and" and share * table.rows >= 10:
            first_share = share ** rng.uniform(0.3, 0.7)
            a = self.selective_column(table, first_share)
            b = self.selective_column(table, share / first_share)
            if a != b:
                first, second = comparison(rng, a, first_share), comparison(rng, b, share / first_share)
                for keys in [a], [b], [a, b], [b, a]:
                    offer(table, keys, weight=0.7)
                return lambda r: f"{first(r)} AND {second(r)}"
        if form == "or":
            a, b = (self.selective_column(table, share / 2) for _ in range(2))
            first, second = comparison(rng, a, share / 2), comparison(rng, b, share / 2)
            offer(table, [a])
            offer(table, [b])
            return lambda r: f"({first(r)} OR {second(r)})"
        column = self.selective_column(table, share)
        offer(table, [column])
        if form == "state" and table.rows >= 1000:
            test, state = comparison(rng, column, min(0.5, share * 8)), self.rare_state(table)
            offer(table, [column], f"WHERE {state}")
            offer(table, [table.state, column], weight=0.5)
            return lambda r: f"{state} AND {test(r)}"
        self.offer_covering(table, [column])
        if column.fraction == table.key.fraction:
            self.candidates.using("brin", table, column.name, weight=1)
        return comparison(rng, column, share)

    def offer_covering(self, table: Table, keys: list[Column]) -> None:
        included = ", ".join(it.name for it in table.measures if it not in keys)
        self.candidates.btree(table, keys, f"INCLUDE ({included})", weight=0.4)

    def on(self, link: Link) -> str:
        self.candidates.btree(link.child, link.references, weight=1.5)
        self.candidates.btree(link.parent, link.keys, weight=1.5)
        self.offer_covering(link.child, link.references)
        return link.condition

    def schema(self: Self, shapes: Sequence[Callable[[Self], Template]], extensions: Sequence[str] = ()) -> Schema:
        """No shape is used again before all have been."""
        count = self.rng.randint(22, 30)
        order = self.rng.sample(shapes, len(shapes))
        templates = [order[number % len(order)](self) for number in range(count)]
        return Schema(setup_sql(self.rng, self.tables, list(extensions)), self.candidates.pick(self.rng), templates)
