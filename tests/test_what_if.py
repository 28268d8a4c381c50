"""The real index is the oracle for the hypothetical one."""

import re

import pytest
from helpers import explain, rows, value

PLACES = """
    CREATE EXTENSION stis; CREATE EXTENSION postgis; CREATE EXTENSION btree_gist; CREATE EXTENSION pg_trgm;
    SELECT setseed(0.1);
    CREATE TABLE places AS
    SELECT n AS id, (random() * 5000)::int AS owner_no, n % 50 = 0 AS open, md5(n::text) AS code,
           timestamptz '2024-01-01' + n * interval '1 min' AS seen, ARRAY[n % 1000, 1000 + n % 77] AS tags,
           jsonb_build_object('k', n % 3000, 'v', n % 3) AS doc, int4range(n * 7 % 100000, n * 7 % 100000 + 5) AS span,
           point(random(), random()) AS spot, ST_Point(random() * 10, random() * 10, 4326) AS geom
    FROM generate_series(1, 120000) n;
    CREATE TABLE zones AS SELECT n AS id, ST_Expand(ST_Point(n / 10.0, 5, 4326), 0.02) AS area
    FROM generate_series(1, 90) n;
    CREATE TABLE parts (day int, owner_no int, code text) PARTITION BY RANGE (day);
    CREATE TABLE parts_a PARTITION OF parts FOR VALUES FROM (0) TO (5);
    CREATE TABLE parts_b (code text, dropped int, owner_no int, day int);
    ALTER TABLE parts_b DROP dropped;
    ALTER TABLE parts ATTACH PARTITION parts_b DEFAULT;
    INSERT INTO parts SELECT id % 10, owner_no, code FROM places;
    VACUUM ANALYZE;"""
HERE = "ST_Point(5, 5, 4326)"
CASES = [
    ("places (owner_no)", "* FROM places WHERE owner_no = 7"),
    ("places (owner_no, seen DESC)", "* FROM places WHERE owner_no < 900 ORDER BY owner_no DESC, seen LIMIT 500"),
    ("places (owner_no) INCLUDE (seen)", "seen FROM places WHERE owner_no < 300"),
    ("places (owner_no) WHERE open", "* FROM places WHERE open AND owner_no < 200"),
    ("places (upper(code))", "* FROM places WHERE upper(code) = 'A'"),
    ("places ((owner_no % 1000 + 1))", "* FROM places WHERE owner_no % 1000 + 1 = 5"),
    ("places (code text_pattern_ops)", "* FROM places WHERE code LIKE 'abc%'"),
    ('places (code COLLATE "C") WITH (fillfactor = 50)', 'code FROM places ORDER BY code COLLATE "C" LIMIT 900'),
    ("places USING hash (code)", "* FROM places WHERE code = 'a'"),
    ("places USING hash (owner_no)", "* FROM places WHERE owner_no = 7"),
    ("places USING gist (geom)", f"* FROM places WHERE ST_DWithin(geom, {HERE}, 0.1)"),
    ("places USING gist (geom)", f"* FROM places WHERE geom && ST_Expand({HERE}, 0.4)"),
    ("places USING gist (geom)", f"* FROM places ORDER BY geom <-> {HERE} LIMIT 10"),
    ("places USING gist (geom)", "count(*) FROM zones z JOIN places p ON ST_Intersects(area, geom) WHERE z.id < 9"),
    ("places USING gist (geom, seen)", f"* FROM places WHERE geom && ST_Expand({HERE}, 1) AND seen < '2024-01-05'"),
    (
        "places USING gist ((geom::geography))",
        f"* FROM places WHERE ST_DWithin(geom::geography, {HERE}::geography, 900)",
    ),
    ("places USING gist (span)", "* FROM places WHERE span && int4range(5, 90)"),
    ("places USING gist (code gist_trgm_ops (siglen = 32))", "* FROM places WHERE code LIKE '%abcde%'"),
    ("places USING spgist (spot)", "spot FROM places WHERE spot <@ box '(0.1,0.1),(0.12,0.12)'"),
    ("places USING spgist (geom)", f"* FROM places WHERE geom && ST_Expand({HERE}, 0.4)"),
    ("places USING gin (tags)", "* FROM places WHERE tags @> '{7}'"),
    ("places USING gin (doc jsonb_path_ops)", """* FROM places WHERE doc @> '{"k": 7}'"""),
    ("places USING gin (doc)", """* FROM places WHERE doc @> '{"k": 7}'"""),
    ("places USING gin (code gin_trgm_ops)", "* FROM places WHERE code LIKE '%abcde%'"),
    ("places USING brin (seen)", "* FROM places WHERE seen BETWEEN '2024-01-10' AND '2024-01-12'"),
    (
        "places USING brin (seen) WITH (pages_per_range = 8)",
        "* FROM places WHERE seen BETWEEN '2024-01-10' AND '2024-01-11'",
    ),
    ("parts (owner_no)", "* FROM parts WHERE owner_no = 7"),
    ("parts (upper(code)) WHERE owner_no > 0", "* FROM parts WHERE upper(code) = 'A' AND owner_no > 0"),
]


@pytest.fixture(scope="module")
def places(cluster):
    with cluster.database() as name, cluster.connect(name) as connection:
        cluster.psql(name, PLACES)
        connection.execute("SET max_parallel_workers_per_gather = 0; SET jit = off")
        yield connection


def hypothetical_plan(db, query, indexes=None, hide=None):
    return "\n".join(
        line for (line,) in db.execute("SELECT stis_explain(%s, %s, %s::regclass[])", [query, indexes, hide])
    )


def shape(plan):
    return re.sub(r"\(cost=.*|(?<=using )\S+|(?<=Index Scan on )\S+", "", plan)


def cost(plan):
    return float(re.findall(r"\.\.([\d.]+) rows", plan)[0])


@pytest.mark.parametrize(("index", "query"), CASES)
def test_hypothetical_plan_has_the_real_shape_and_cost(places, index, query):
    index, query = f"CREATE INDEX tried ON {index}", f"SELECT {query}"
    imagined = hypothetical_plan(places, query, [index])
    with places.transaction(force_rollback=True):
        places.execute(index)
        if places.execute(
            "SELECT FROM pg_index WHERE indexrelid = 'tried'::regclass AND indexprs IS NOT NULL"
        ).rowcount:
            places.execute("ANALYZE places")
        real = explain(places, query)
    assert "tried" in imagined
    assert shape(imagined) == shape(real)
    assert cost(imagined) == pytest.approx(cost(real), rel=0.1)


def test_hiding_an_index_gives_the_plan_without_it(places):
    for table in "places", "parts":
        query = f"SELECT * FROM {table} WHERE owner_no = 7"
        without = explain(places, query)
        with places.transaction(force_rollback=True):
            places.execute(f"CREATE INDEX hidden ON {table} (owner_no)")
            assert shape(explain(places, query)) != shape(without)
            assert shape(hypothetical_plan(places, query, hide=["hidden"])) == shape(without)


def test_what_if_reports_each_statement(places):
    queries = ["SELECT * FROM places WHERE owner_no = 7", "SELECT count(*) FROM zones", "SELECT * FROM gone"]
    indexes = ["CREATE INDEX ON places (owner_no)"]
    helped, untouched, skipped = rows(places, "SELECT * FROM stis_what_if(%s, %s)", [indexes, queries])
    assert helped.cost_before == pytest.approx(cost(explain(places, queries[0])), abs=0.01)
    assert helped.cost_after < helped.cost_before / 10
    assert helped.ms_after < helped.ms_before / 10
    assert helped.indexes_used == ["hypothetical_1"]
    assert (untouched.cost_after, untouched.indexes_used) == (untouched.cost_before, [])
    assert (skipped.cost_before, skipped.skipped) == (None, 'relation "gone" does not exist')
    assert value(places, "SELECT count(*) FROM pg_indexes WHERE tablename = 'places'") == 0


def test_an_index_counts_wherever_a_statement_reaches_its_table(db):
    db.execute("""
        CREATE TABLE parts (LIKE items) PARTITION BY HASH (id);
        CREATE TABLE part PARTITION OF parts FOR VALUES WITH (MODULUS 1, REMAINDER 0);
        INSERT INTO parts TABLE items; CREATE VIEW seen AS TABLE parts; ANALYZE parts""")
    reaching = [f"SELECT * FROM {name} WHERE owner_no = 7" for name in ("parts", "part", "seen")]
    reaching += ["SELECT max(owner_no) FROM parts", "SELECT (SELECT sum(id) FROM part WHERE owner_no = 7)"]
    removed_join = "SELECT count(*) FROM part LEFT JOIN items USING (id)"
    queries = [*reaching, removed_join, "SELECT * FROM items WHERE id = 7"]
    changes = "SELECT sign(cost_after - cost_before) FROM stis_what_if(%s, %s, %s::regclass[])"
    for table in "parts", "part":
        found = db.execute(changes, [[f"CREATE INDEX ON {table} (owner_no)"], queries, None]).fetchall()
        assert found == [(-1,)] * 5 + [(0,)] * 2
    assert db.execute(changes, [None, queries, ["items_pkey"]]).fetchall() == [(0,)] * 5 + [(1,)] * 2
