"""Tables of random shape, the links between them, and the SQL that fills them."""

import random
from dataclasses import dataclass, field

from bench.generated.columns import WIDTHS, Column, some_nulls
from bench.generated.draws import any_order, any_skew, ascending, log_integer, scattered

# These two limits keep the largest tables quick to fill.
MOST_VALUES = 12_000_000
MOST_BYTES = 330_000_000
NOUNS = (
    "apiary barge canal depot ferry glacier harbour island jetty kiln lagoon meadow nursery orchard pasture quarry "
    "reef silo tunnel upland valley wharf yard beacon cellar forge grove hangar mill pier"
)


@dataclass
class Table:
    """Column names begin with the table's, so statements need aliases only for self-joins."""

    name: str
    rows: int
    key: Column
    # Statements filter, group and sort on these.
    attributes: list[Column]
    # These are the attributes that can be added up.
    measures: list[Column]
    # Statements test this for its rarest value, which never changes and so suits a partial index.
    state: Column
    # This maps the name of every column to its SQL.
    expressions: dict[str, str]
    primary_key: list[str] = field(default_factory=list)
    # This is the partition key, with the bounds between the partitions.
    partitioning: tuple[str, list[str]] | None = None

    @property
    def note(self) -> str:
        """The long text that pads the row."""
        return f"{self.name}_note"

    def add(self, column: Column) -> Column:
        self.expressions[column.name] = column.expression()
        return column


@dataclass(frozen=True)
class Link:
    """Each row of the child refers to at most one row of the parent."""

    child: Table
    parent: Table
    references: list[Column]
    keys: list[Column]

    @property
    def condition(self) -> str:
        return " AND ".join(f"{a.name} = {b.name}" for a, b in zip(self.references, self.keys, strict=True))


def names(columns: list[Column]) -> str:
    return ", ".join(it.name for it in columns)


def table_names(rng: random.Random) -> list[str]:
    nouns = NOUNS.split()
    return rng.sample(nouns, len(nouns))


def random_attribute(rng: random.Random, name: str, kind: str, rows: int, distinct: int, peers: list[Column]) -> Column:
    fraction = any_order(rng, rows)
    if peers and rng.random() < 0.25:
        # The planner takes columns to be independent, so this misleads it.
        fraction = f"(CASE WHEN {scattered(rng)} < 0.9 THEN {rng.choice(peers).fraction} ELSE {fraction} END)"
    distinct = min(distinct, {"bool": 2, "date": 4000}.get(kind, distinct))
    return Column(name, kind, distinct, fraction, any_skew(rng), some_nulls(rng))


def random_table(rng: random.Random, name: str, rows: int, has_key: bool, widest: int = 300) -> Table:
    key = Column(f"{name}_id", rng.choice(["int4", "int8"]), rows, ascending(rows))
    state = Column(f"{name}_state", rng.choice(["int4", "text", "char(12)"]), rng.randint(2, 6), scattered(rng), 3)
    # Every table has two measures, the first with many values, and a column with few.
    many = max(2, rows // 2)
    kinds = [(rng.choice(["numeric", "float8", "int8"]), log_integer(rng, max(2, many // 10), many))]
    kinds += [(rng.choice(["numeric", "int4"]), log_integer(rng, 5, many))]
    kinds += [(rng.choice(["text", "char(12)", "int4"]), rng.randint(3, min(40, many)))]
    extra = max(1, min(rng.randint(1, 10), MOST_VALUES // rows - 3))
    kinds += [(rng.choice([*WIDTHS, "date", "text"]), log_integer(rng, 2, many)) for _ in range(extra)]
    attributes: list[Column] = []
    for number, (kind, distinct) in enumerate(kinds):
        attributes.append(random_attribute(rng, f"{name}_c{number}", kind, rows, distinct, attributes))
    table = Table(name, rows, key, attributes, attributes[:2], state, {key.name: f"(g - 1)::{key.type}"})
    for column in [state, *attributes]:
        table.add(column)
    width = min(log_integer(rng, 40, widest), MOST_BYTES // rows - 40)
    padding = width - sum(WIDTHS[it.type] for it in [key, state, *attributes])
    table.expressions[table.note] = f"repeat(to_hex(hashint4(g)), {max(1, padding // 8)})"
    table.primary_key = [key.name] if has_key else []
    return table


def link(rng: random.Random, child: Table, parent: Table) -> Link:
    """Skew favours the parent's first rows, so a filter on its sorted columns gets an unexpected share of children."""
    name, order = f"{child.name}_{parent.name}", any_order(rng, child.rows)
    reference = child.add(Column(name, parent.key.type, parent.rows, order, any_skew(rng), some_nulls(rng)))
    return Link(child, parent, [reference], [parent.key])


def table_sql(rng: random.Random, table: Table) -> list[str]:
    columns = rng.sample(list(table.expressions.items()), len(table.expressions))
    values = ",\n    ".join(f"{expression} AS {name}" for name, expression in columns)
    rows = f"SELECT {values}\nFROM generate_series(1, {table.rows}) g"
    if table.partitioning:
        key, bounds = table.partitioning
        ranges = zip(["MINVALUE", *bounds], [*bounds, "MAXVALUE"], strict=True)
        statements = [
            f"CREATE TEMPORARY TABLE layout AS {rows} WITH NO DATA",
            f"CREATE TABLE {table.name} (LIKE layout) PARTITION BY RANGE ({key})",
            "DROP TABLE layout",
            *(
                f"CREATE TABLE {table.name}_{number} PARTITION OF {table.name} FOR VALUES FROM ({low}) TO ({high})"
                for number, (low, high) in enumerate(ranges)
            ),
            f"INSERT INTO {table.name} {rows}",
        ]
    else:
        statements = [f"CREATE TABLE {table.name} AS {rows}"]
    if table.primary_key:
        statements.append(f"ALTER TABLE {table.name} ADD PRIMARY KEY ({', '.join(table.primary_key)})")
    return statements


def setup_sql(rng: random.Random, tables: list[Table], extensions: list[str]) -> str:
    statements = [f"CREATE EXTENSION IF NOT EXISTS {it}" for it in extensions]
    statements += [it for table in tables for it in table_sql(rng, table)]
    return "".join(f"{it};\n" for it in [*statements, "VACUUM ANALYZE"])
