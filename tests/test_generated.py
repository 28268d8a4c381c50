"""Seeded schemas and queries: no crash, no DDL that fails, no advice that comes again after it was followed.

STIS_SEEDS=500 tries more of them.
"""

import os
import random

import pytest
from helpers import ICU_STAND_IN, advice, value

ROWS = 12_000
# A type, its value from the integer {0}, and conditions on the column {c} with such values {a} and {b}.
ORDERED = ["{c} = {a}", "{c} IN ({a}, {b})", "{c} BETWEEN {a} AND {b}", "{c} > {a}", "{c} <> {a}", "{c} IS NULL"]
TEXTUAL = [*ORDERED, "lower({c}) = {a}", "{c} LIKE 'a1%'", "{c} ILIKE '%a1b%'", "left({c}, 3) = 'abc'", "{c} ~ 'a.b'"]
NEAR = "ST_DWithin({c}, {a}, 0.01)"
TYPES = [
    ("int", "{0}", [*ORDERED, "{c} % 100 = 7", "{c} > 0 AND 1000 / {c} = 3", "{c} = {a} + 0.0"]),
    ("bigint", "{0}::int8 * 1000003", ORDERED),
    ("numeric(12, 2)", "{0} / 4.0", ORDERED),
    ("float8", "sqrt({0})", ORDERED),
    ("counted", "{0}", ORDERED),
    ("boolean", "{0} % 40 = 0", ["{c}", "NOT {c}", "{c} IS TRUE"]),
    ("mood", "(enum_range(NULL::mood))[1 + {0} % 3]", ORDERED),
    ("text", "md5({0}::text)", TEXTUAL),
    ('varchar(40) COLLATE "und-x-icu"', "md5({0}::text)", TEXTUAL),
    ("char(8)", "md5({0}::text)::char(8)", ORDERED),
    ("uuid", "md5({0}::text)::uuid", ORDERED),
    ("date", "date '2020-01-01' + {0}", ORDERED),
    ("timestamp", "timestamp '2020-01-01' + {0} * interval '1 h'", [*ORDERED, "{c}::date = '2020-01-05'"]),
    ("timestamptz", "to_timestamp({0} * 600)", [*ORDERED, "{c} > now() - interval '1 day'"]),
    ("inet", "inet '10.0.0.0' + {0}", [*ORDERED, "{c} << '10.0.1.0/26'"]),
    ("int[]", "ARRAY[{0}, {0} % 7, NULL]", ["{c} @> ARRAY[77]", "{c} && {a}", "{c}[1] = 5", "{c} = {a}"]),
    (
        "jsonb",
        "jsonb_build_object('k', {0})",
        ["{c} @> {a}", "{c} ->> 'k' = '5'", "({c} ->> 'k')::int < 9", "{c} ? 'x'"],
    ),
    ("json", "to_json({0})", ["{c} IS NULL", "{c}::text = '5'"]),
    ("int4range", "int4range({0}, {0} + 3)", ["{c} && {a}", "{c} @> 55", "lower({c}) = 4"]),
    ("tsvector", "to_tsvector('simple', 'w' || {0})", ["{c} @@ 'w5'::tsquery"]),
    ("point", "point({0} % 101, {0} / 101)", ["{c} <@ box({a}, {b})"]),
    (
        "geometry",
        "ST_Point({0} % 101 / 10.0, {0} / 1010.0)",
        [NEAR, "{c} && {a}", "ST_Contains(ST_Expand({a}, 0.2), {c})"],
    ),
    ("geography", "ST_Point({0} % 101 / 10.0, {0} / 1010.0)::geography", [NEAR, "ST_Intersects({c}, {a})"]),
]
SPATIAL = ("point", "geometry", "geography")
NAMES = ["c{}", '"Col {}"', '"größe ""{}"""', '"a;--{}"', '"{}名前"']


@pytest.fixture(scope="module")
def template(cluster):
    with cluster.database() as name:
        cluster.psql(
            name,
            """CREATE EXTENSION stis; CREATE SCHEMA "Ext"; CREATE EXTENSION postgis SCHEMA "Ext";
            CREATE EXTENSION pg_trgm; CREATE EXTENSION btree_gist; CREATE EXTENSION btree_gin;
            CREATE TYPE mood AS ENUM ('low', 'it''s ok', 'high'); CREATE DOMAIN counted AS int CHECK (VALUE >= 0);""",
        )
        cluster.psql(name, ICU_STAND_IN)
        yield name


def make_table(db, dice, name):
    columns = [(dice.choice(NAMES).format(n), *dice.choice(TYPES)) for n in range(dice.randint(2, 7))]
    partitioned = dice.random() < 0.25
    listed = ", ".join(f"{column} {kind}" for column, kind, _, _ in columns)
    db.execute(f"CREATE TABLE {name} (id int, link int, {listed}) {'PARTITION BY HASH (id)' * partitioned}")
    for part in range(3 * partitioned):
        db.execute(f'CREATE TABLE {name[:-1]}{part}" PARTITION OF {name} FOR VALUES WITH (MODULUS 3, REMAINDER {part})')
    spreads = ["n", "(n * 7919 % 10007)", "(n % 500)", "(n % 5)", "nullif(n * 31 % 50, 0)", "(n * n % 1009 / 100)"]
    values = ", ".join(f"({make.format(dice.choice(spreads))})::{kind}" for _, kind, make, _ in columns)
    db.execute(f"INSERT INTO {name} SELECT n, n * 13 % {ROWS}, {values} FROM generate_series(1, {ROWS}) n")
    for ddl in "ALTER TABLE {} ADD PRIMARY KEY (id)", "CREATE INDEX ON {} (link)", "CREATE INDEX ON {} (link, id)":
        if dice.random() < 0.3:
            db.execute(ddl.format(name))
    return name, columns


def make_query(dice, tables):
    def condition(alias, columns):
        column, _, make, forms = dice.choice(columns)
        low = dice.randint(0, 600)
        a, b = (f"({make.format(n)})" for n in (low, low + dice.choice([1, 20, 900])))
        return f"({dice.choice(forms).format(c=f'{alias}.{column}', a=a, b=b)})"

    def conditions(alias, columns):
        return dice.choice([" AND ", " AND ", " OR "]).join(
            condition(alias, columns) for _ in range(dice.randint(1, 3))
        )

    (table, columns), (other, other_columns) = dice.choice(tables), dice.choice(tables)
    where, other_where = conditions("t", columns), conditions("u", other_columns)
    column, kind, make, _ = dice.choice(columns)
    order = "t.id" if kind == "json" else f"t.{column} <-> {make.format(5)}" if kind in SPATIAL else f"t.{column} DESC"
    return dice.choice(
        [
            f"SELECT * FROM {table} t WHERE {where}",
            f"SELECT count(*), max(link) FROM {table} t WHERE {where}",
            f"SELECT t.id FROM {table} t WHERE {where} ORDER BY {order} LIMIT 5",
            f"SELECT * FROM {table} t ORDER BY {order}, id LIMIT 20",
            f"SELECT t.id, u.link FROM {table} t JOIN {other} u ON u.id = t.link WHERE {where}",
            f"SELECT t.id FROM {table} t LEFT JOIN {other} u ON u.link = t.id AND ({other_where}) WHERE {where}",
            f"SELECT id FROM {table} t WHERE ({where}) AND EXISTS (SELECT FROM {other} u "
            f"WHERE u.link = t.id AND ({other_where}))",
            f"WITH w AS MATERIALIZED (SELECT id FROM {table} t WHERE {where}) SELECT id FROM w "
            f"UNION ALL SELECT id FROM {other} u WHERE {other_where}",
            f"UPDATE {table} t SET link = link WHERE {where}",
            f"DELETE FROM {table} t WHERE {where}",
        ]
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("STIS_SEEDS", "25"))))
def test_advice_runs_and_is_not_repeated(cluster, template, seed):
    dice = random.Random(seed)
    with cluster.database(template) as name, cluster.connect(name) as db:
        db.execute('SET search_path = public, "Ext"')
        tables = [make_table(db, dice, f'"T {n}"') for n in range(dice.randint(1, 3))]
        db.execute("VACUUM ANALYZE")
        queries = [make_query(dice, tables) for _ in range(dice.randint(3, 12))]
        assert (
            value(db, "SELECT array_agg(skipped) FILTER (WHERE skipped > '') FROM stis_what_if(NULL, %s)", [queries])
            is None
        )

        budget = dice.choice([300_000, 10**6, 10**9])
        steps = advice(db, queries, budget=str(budget))
        assert sum(step.size_bytes for step in steps if step.action == "create") <= budget
        db.execute("SET search_path = ''")
        for step in steps:
            db.execute(step.ddl)
        db.execute('SET search_path = public, "Ext"')
        again = advice(db, queries, budget=str(budget))
        # Under a tight budget, an index that came out smaller than estimated leaves room for a new one.
        if budget == 10**9:
            assert [step.ddl for step in again if step.action != "drop"] == []
        assert not {step.ddl.split(" ON ")[-1] for step in again} & {step.ddl.split(" ON ")[-1] for step in steps}
