"""One or two fact tables around a few dimensions."""

import random

from bench.generated.analytic import SHAPES
from bench.generated.columns import Column
from bench.generated.draws import log_integer, scaled
from bench.generated.schema import Schema
from bench.generated.tables import Link, Table, link, random_table, table_names
from bench.generated.workload import Workload


def composite_key(table: Table, position: str, positions: int, batch_size: int) -> list[Column]:
    """Split `position`, which is SQL, into a batch and a slot in it."""
    batch = Column(f"{table.name}_batch", "int4", positions // batch_size, table.key.fraction)
    slot = Column(f"{table.name}_slot", "int4", batch_size, "")
    table.expressions |= {batch.name: f"{position} / {batch_size}", slot.name: f"{position} % {batch_size}"}
    if table.primary_key:
        table.primary_key = [batch.name, slot.name]
    return [batch, slot]


def star(rng: random.Random, scale: float = 1.0) -> Schema:
    names, has_keys = table_names(rng), rng.random() < 0.5
    facts = random_table(rng, names.pop(), scaled(log_integer(rng, 300_000, 2_500_000), scale), has_keys)
    sizes = [log_integer(rng, 20_000, 200_000), *(log_integer(rng, 10, 100_000) for _ in range(rng.randint(2, 5)))]
    dimensions = [random_table(rng, names.pop(), scaled(it, scale), has_keys) for it in sizes]
    tables = [facts, *dimensions]
    links = [link(rng, facts, it) for it in dimensions]
    if rng.random() < 0.5:
        step, batch_size = rng.randint(3, 12), rng.randint(2, 16)
        sequel = random_table(rng, names.pop(), facts.rows // step, has_keys)
        # A prime above the row count permutes the rows, so that the two tables are in different orders.
        row = rng.choice(["(g - 1)", f"(g::int8 * 15485863 % {sequel.rows})::int4"])
        references = composite_key(sequel, f"{row} * {step}", facts.rows, batch_size)
        links.append(Link(sequel, facts, references, composite_key(facts, "(g - 1)", facts.rows, batch_size)))
        links += [link(rng, sequel, it) for it in rng.sample(dimensions, 2)]
        tables.append(sequel)
    return Workload(rng, tables, links).schema(SHAPES)
