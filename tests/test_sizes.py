"""The size that advice states, against the index once it is built."""

import pytest
from helpers import advice, value

EVENTS = """
    CREATE EXTENSION stis; CREATE EXTENSION postgis; CREATE EXTENSION btree_gist; CREATE EXTENSION pg_trgm;
    SELECT setseed(0.3);
    CREATE TABLE events AS
    SELECT n AS id, n / 8 AS batch, (random() * 40000)::int AS scattered, (random() ^ 6 * 90000)::int AS skewed,
           CASE WHEN n % 3 > 0 THEN (random() * 1e6)::int8 END AS sparse, (random() * 900)::numeric(8, 2) AS price,
           repeat('x', n % 40) || n AS label, substr(md5(n::text), 1, 14) AS code, 
           timestamptz '2024-01-01' + random() * interval '30 days' AS seen,
           ARRAY[(random() * 5000)::int, (random() * 300000)::int, n % 20] AS tags,
           jsonb_build_object('user', (random() * 60000)::int, 'kind', n % 5) AS doc,
           to_tsvector('simple',
               concat_ws(' ', 'a' || n % 9000, 'b' || n % 70, 'c' || (random() ^ 4 * 50000)::int)) AS words,
           int4range(n * 7 % 100003, n * 7 % 100003 + 5) AS span, (n % 90000)::text::xid AS txn,
           point(random(), random()) AS spot,
           tsrange('2024-01-01'::date + n * interval '1 s', '2024-01-01'::date + (n + 9) * interval '1 s') AS stay,
           ST_Point(random() * 10, random() * 10, 4326) AS geom, ST_Point(random(), random(), 4326)::geography AS geog
    FROM generate_series(1, 250000) n;
    VACUUM ANALYZE;"""
HERE = "ST_Point(0.5, 0.5, 4326)"
CASES = [
    ("btree (id)", "id = 7"),
    ("btree (batch)", "batch = 7"),
    ("btree (scattered)", "scattered = 7"),
    ("btree (skewed)", "skewed = 70007"),
    ("btree (sparse)", "sparse = 7"),
    ("btree (price)", "price = 7"),
    ("btree (upper(label))", "upper(label) = 'X'"),
    ("WHERE (sparse IS NULL)", "sparse IS NULL AND upper(code) = 'A'"),
    ("hash (txn)", "txn = '7'"),
    ("gist (geom)", f"ST_DWithin(geom, {HERE}, 0.01)"),
    ("gist (geom, seen)", f"geom && ST_Expand({HERE}, 1) AND seen BETWEEN '2024-01-02' AND '2024-01-03'"),
    ("gist (geog)", f"ST_DWithin(geog, {HERE}::geography, 50)"),
    ("gist (span)", "span @> 7"),
    ("gist (stay)", "stay @> timestamp '2024-01-01 00:01'"),
    ("spgist (spot kd_point_ops)", "spot <@ box '(0,0),(0.01,0.01)'"),
    ("gin (tags)", "tags @> '{290007}'"),
    ("gin (doc jsonb_path_ops)", """doc @> '{"user": 7}'"""),
    ("gin (doc)", "doc ? 'missing'"),
    ("gin (words)", "words @@ 'a77'"),
    ("gin (code public.gin_trgm_ops)", "code LIKE '%abcde%'"),
]


@pytest.fixture(scope="module")
def events(cluster):
    with cluster.database() as name, cluster.connect(name) as connection:
        cluster.psql(name, EVENTS)
        yield connection


@pytest.mark.parametrize(("index", "condition"), CASES)
def test_the_estimate_is_within_15_percent(events, index, condition):
    if index == "gist (stay)" and events.info.server_version >= 180000:
        pytest.xfail("18 sorts ranges before it builds, and packs evenly spread ones 45% tighter than estimated")
    (step,) = (it for it in advice(events, [f"SELECT * FROM events WHERE {condition}"]) if it.action == "create")
    assert index in step.ddl
    with events.transaction(force_rollback=True):
        events.execute(step.ddl.replace("CONCURRENTLY", ""))
        assert step.size_bytes == pytest.approx(value(events, "SELECT pg_indexes_size('events')"), rel=0.15)
