"""An automatic index changes no result, and fails or slows no statement that worked without it."""

import os

import pytest
from helpers import (
    BY_OWNER,
    OWN_COMMENT,
    advice,
    built,
    configure,
    history,
    index_flags,
    let_cycles_pass,
    rows,
    tune,
    value,
    wait_for,
)
from psycopg import errors

LONG_TEXT = "SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n"
NAMES = "SELECT md5(n::text)::varchar(40) s FROM generate_series(1, 60000) n"
BY_NAME = "SELECT * FROM t ORDER BY s LIMIT 5"
HITS = """CREATE EXTENSION postgis; CREATE EXTENSION btree_gist; CREATE TABLE hit AS
    SELECT ST_Point(random(), random())::geometry(Point) spot,
           ('2001:db8::' || to_hex((random() * 65535)::int))::inet ip
    FROM generate_series(1, 60000)"""
NEAR_HITS = "SELECT count(*) FROM hit WHERE spot && ST_MakeEnvelope(0.1, 0.1, 0.4, 0.4) AND ip > '2001:db8::f000'"
VISITS = """CREATE TABLE visit AS SELECT CASE WHEN n % 10 < 7 THEN 'anonymous' ELSE 'user' || n END who
    FROM generate_series(1, 100000) n"""
PLACES = """CREATE SCHEMA gis; CREATE EXTENSION postgis SCHEMA gis;
    CREATE TABLE t AS SELECT random() * 100 x, random() * 60 y FROM generate_series(1, 5000);
    GRANT INSERT ON t TO pg_monitor"""
NEAR_PLACES = """SELECT * FROM t WHERE gis.ST_DWithin(
    gis.ST_SetSRID(gis.ST_MakePoint(x, y), 4326)::gis.geography, gis.ST_MakePoint(10, 10)::gis.geography, 5000)"""
REVOKE = "REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA gis FROM PUBLIC"
WRITE_PLACE = "SET ROLE pg_monitor; INSERT INTO t VALUES (1, 1)"


def test_addresses_beside_points(db):
    db.execute(HITS)
    before = value(db, NEAR_HITS)
    assert tune(db, NEAR_HITS)
    assert value(db, NEAR_HITS) == before


def test_one_nan_point_hides_no_other_row(db):
    db.execute(
        "CREATE TABLE dot AS SELECT n id, point(random() * 80, random() * 80) p FROM generate_series(1, 30000) n"
    )
    query = """SELECT sum((SELECT count(*) FROM dot WHERE id > 0 AND p <@ box(point(i, j), point(i + 2, j + 2))))
        FROM generate_series(0, 78, 13) i, generate_series(0, 78, 13) j"""
    before = value(db, query)
    assert [it.definition for it in tune(db, "SELECT id FROM dot WHERE p <@ box '(1,1),(2,2)'")] == [
        "USING spgist (p kd_point_ops)"
    ]
    db.execute("INSERT INTO dot VALUES (0, point('NaN', 40)), (0, point(1e200, 1e200))")
    assert value(db, query) == before


def test_a_collation_that_ignores_case_gets_no_index_that_goes_by_bytes(db):
    try:
        db.execute("CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level1', deterministic = false)")
    except errors.FeatureNotSupported:
        pytest.skip("this server has no ICU")
    db.execute("CREATE TABLE t AS SELECT ('user' || n) COLLATE loose AS who FROM generate_series(1, 30000) n")
    tune(db, "SELECT * FROM t WHERE who = 'USER7'")
    assert rows(db, "SELECT * FROM t WHERE who = 'USER7'") == [("user7",)]


def test_a_dominant_value_stays_cheap_to_insert(db):
    def pages_to_insert(table):
        insert = f"INSERT INTO {table} SELECT 'anonymous' FROM generate_series(1, 5000)"
        return value(db, f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {insert}")[0]["Plan"]["Shared Hit Blocks"]

    db.execute(f"{VISITS}; CREATE TABLE twin AS TABLE visit; CREATE INDEX ON twin (who)")
    assert tune(db, "SELECT * FROM visit WHERE who = 'user17'")
    assert pages_to_insert("visit") < 3 * pages_to_insert("twin")


def test_a_column_of_documents_gets_no_radix_tree(db):
    db.execute(f"{VISITS}; INSERT INTO visit SELECT string_agg(md5(n::text), '') FROM generate_series(1, 5000) n")
    assert not tune(db, "SELECT * FROM visit WHERE who = 'user17'")


def test_widening_a_column_keeps_an_index_that_still_fits(db):
    db.execute(
        "CREATE TABLE member AS SELECT n, ('u' || n || '@example.com')::varchar(254) email"
        " FROM generate_series(1, 60000) n"
    )
    assert tune(db, "SELECT count(*) FROM member WHERE upper(email) = upper('u5@example.com')")
    db.execute("ALTER TABLE member ALTER email TYPE varchar(320)")
    assert index_flags(db) == [(True, True)]


OWN_COLLATION = (
    f'CREATE COLLATION own FROM "C"; CREATE TABLE t AS {NAMES}',
    "SELECT * FROM t ORDER BY s COLLATE own LIMIT 5",
)
# Each is a database, the statement to tune for, whether that gets an index, and what comes later.
LATER = {
    "array of an unhashable type": (
        "CREATE TABLE t AS SELECT n, NULL::money[] m FROM generate_series(1, 60000) n",
        "SELECT * FROM t WHERE m = '{1}'",
        False,
        "INSERT INTO t VALUES (0, '{1}')",
    ),
    "infinite date beside a shape": (
        """CREATE EXTENSION postgis; CREATE EXTENSION btree_gist; CREATE TABLE t AS
        SELECT ST_Point(random(), random()) spot, current_date - (random() * 999)::int AS day
        FROM generate_series(1, 60000)""",
        "SELECT * FROM t WHERE spot && ST_MakeEnvelope(0.1, 0.1, 0.3, 0.3) AND day > current_date - 30",
        True,
        "INSERT INTO t SELECT spot, 'infinity' FROM t LIMIT 2000",
    ),
    "writer without EXECUTE": (f"{PLACES}; {REVOKE}", NEAR_PLACES, False, WRITE_PLACE),
    "EXECUTE revoked later": (PLACES, NEAR_PLACES, True, f"{REVOKE}; {WRITE_PLACE}"),
    "dropped attribute": (
        """CREATE TYPE address AS (zip int, city text);
        CREATE TABLE t AS SELECT row(n % 9973, 'x')::address a FROM generate_series(1, 60000) n""",
        "SELECT * FROM t WHERE (a).zip = 7",
        True,
        "ALTER TYPE address DROP ATTRIBUTE zip",
    ),
    "dropped collation": (*OWN_COLLATION, True, "DROP COLLATION own"),
    "dropped collation after a new type": (
        *OWN_COLLATION,
        True,
        "ALTER TABLE t ALTER s TYPE varchar(50); DROP COLLATION own",
    ),
    "dropped extension": (PLACES, NEAR_PLACES, True, "DROP EXTENSION postgis"),
    "typed table widened": (
        f"CREATE TYPE shape AS (s varchar(40)); CREATE TABLE t OF shape; INSERT INTO t {NAMES}",
        BY_NAME,
        True,
        f"ALTER TYPE shape ALTER ATTRIBUTE s TYPE text CASCADE; INSERT INTO t {LONG_TEXT}",
    ),
    "parent widened": (
        f"CREATE TABLE t AS {NAMES}; CREATE TABLE parent (s varchar(40)); ALTER TABLE t INHERIT parent",
        BY_NAME,
        True,
        f"ALTER TABLE parent ALTER s TYPE text; INSERT INTO t {LONG_TEXT}",
    ),
    "copied table widened": (
        f"CREATE TABLE t AS {NAMES}",
        BY_NAME,
        True,
        f"CREATE TABLE twin (LIKE t INCLUDING ALL); ALTER TABLE twin ALTER s TYPE text; INSERT INTO twin {LONG_TEXT}",
    ),
    "temporary copy of the same name widened": (
        f"CREATE TABLE t AS {NAMES}",
        BY_NAME,
        True,
        f"CREATE TEMP TABLE t (LIKE t INCLUDING INDEXES); ALTER TABLE t ALTER s TYPE text; INSERT INTO t {LONG_TEXT}",
    ),
}


@pytest.mark.parametrize("case", LATER)
def test_a_later_statement_goes_through(db, case):
    setup, query, gets_an_index, later = LATER[case]
    db.execute(setup)
    assert bool(tune(db, query)) == gets_an_index
    assert db.execute(later).statusmessage


def test_a_copy_keeps_the_applications_indexes(db):
    db.execute("CREATE INDEX ON items (price)")
    assert tune(db, BY_OWNER)
    db.execute("CREATE TABLE twin (LIKE items INCLUDING ALL); CREATE INDEX ON twin (owner_no)")
    db.execute("CREATE TABLE IF NOT EXISTS twin (LIKE items INCLUDING ALL)")
    names = value(db, "SELECT array_agg(indexname::text ORDER BY indexname) FROM pg_indexes WHERE tablename = 'twin'")
    assert names == ["twin_owner_no_idx", "twin_pkey", "twin_price_idx"]


def test_a_copy_keeps_its_constraints_under_a_fixed_snapshot(cluster, database, db):
    db.execute("ALTER TABLE items ADD EXCLUDE (code WITH =)")
    with cluster.connect(database) as copier:
        copier.execute("SET default_transaction_isolation = 'repeatable read'")
        db.execute("CREATE INDEX stis_mine ON items (code)")
        with copier.transaction():
            copier.execute("SELECT 1")
            db.execute(f"CREATE INDEX stis_later ON items (price); COMMENT ON INDEX stis_later IS '{OWN_COMMENT}'")
            db.execute(f"COMMENT ON INDEX stis_mine IS '{OWN_COMMENT}'")
            copier.execute("CREATE TABLE twin (LIKE items INCLUDING ALL)")
    names = value(db, "SELECT array_agg(indexname::text ORDER BY indexname) FROM pg_indexes WHERE tablename = 'twin'")
    assert names == ["twin_code_excl", "twin_pkey"]


def test_a_dead_index_does_not_stay_in_the_old_schema(cluster, database, db):
    configure(db, mode="off")
    db.execute("CREATE SCHEMA old; CREATE TABLE old.t (n int); CREATE INDEX stis_dead ON old.t (n)")
    db.execute(f"COMMENT ON INDEX old.stis_dead IS '{OWN_COMMENT}'")
    db.execute(
        """UPDATE pg_index SET (indisvalid, indisready, indislive) = (false, false, false)
        WHERE indexrelid = 'old.stis_dead'::regclass"""
    )
    cluster.psql(database, "ALTER TABLE old.t SET SCHEMA public; DROP SCHEMA old")
    assert not index_flags(db)


def test_a_revoke_waits_for_no_table(cluster, database, db):
    db.execute(PLACES)
    assert tune(db, NEAR_PLACES)
    with cluster.connect(database) as reader, reader.transaction():
        reader.execute("SELECT FROM t LIMIT 1")
        db.execute(f"SET lock_timeout = '2s'; {REVOKE}")
    wait_for(lambda: not index_flags(db))


@pytest.mark.parametrize(
    "claim", ["SELECT stis_keep('{}')", "COMMENT ON INDEX {} IS 'mine'", "ALTER INDEX {} RENAME TO mine"]
)
def test_an_index_that_someone_has_claimed_stands_in_the_way_as_any_does(db, claim):
    db.execute(OWN_COLLATION[0])
    (index,) = tune(db, OWN_COLLATION[1])
    db.execute(claim.format(index.index_name))
    with pytest.raises(errors.DependentObjectsStillExist):
        db.execute("DROP COLLATION own")


def test_a_restored_index_gives_way_too(cluster, database, db):
    db.execute(OWN_COLLATION[0])
    assert tune(db, OWN_COLLATION[1])
    with cluster.database() as copy:
        cluster.psql(copy, cluster.client("pg_dump", database) + "DROP COLLATION public.own")


def test_a_tablespace_can_be_emptied_and_dropped(cluster, database, db):
    db.execute("SET allow_in_place_tablespaces = on")
    db.execute(f"CREATE TABLESPACE {database} LOCATION ''")
    db.execute(f"CREATE TABLE t TABLESPACE {database} AS {NAMES}")
    assert tune(db, BY_NAME)
    db.execute("CREATE TABLE kept (n int)")
    db.execute(f"CREATE INDEX stis_kept ON kept (n) TABLESPACE {database}")
    db.execute(f"CLUSTER kept USING stis_kept; COMMENT ON INDEX stis_kept IS '{OWN_COMMENT}'")
    db.execute("ALTER TABLE kept SET TABLESPACE pg_default; DROP INDEX stis_kept")
    db.execute("ALTER TABLE t SET TABLESPACE pg_default")
    db.execute(f"DROP TABLESPACE {database}")
    assert len(os.listdir(cluster.data / "pg_tblspc")) == 0


def test_an_earlier_releases_unsafe_indexes_go(tuned):
    configure(tuned, mode="advise")
    tuned.execute(f"{HITS}; {VISITS} WHERE n < 5000; ANALYZE")
    before = value(tuned, NEAR_HITS)
    for name, definition in [
        ("stis_a", "hit USING gist (spot, ip)"),
        ("stis_b", "visit USING hash (who)"),
        ("stis_c", "hit (ip)"),
    ]:
        tuned.execute(f"CREATE INDEX {name} ON {definition}")
    steps = advice(tuned, [NEAR_HITS, "TABLE visit"])
    assert [(it.ddl, "miss rows" in it.reason) for it in steps if it.action == "drop"] == [
        ("DROP INDEX CONCURRENTLY public.stis_a;", True)
    ]
    assert any("stis_b has a risk" in it for it in tuned.notices)

    for name in "stis_a", "stis_b", "stis_c":
        tuned.execute(f"COMMENT ON INDEX {name} IS '{OWN_COMMENT}'")
    wait_for(
        lambda: tuned.execute(BY_OWNER) and len([it for it in history(tuned, "advise") if "not safe" in it.reason]) == 2
    )
    configure(tuned, mode="auto")
    wait_for(lambda: len(history(tuned, "drop")) == 2)
    assert {it.index_name for it in history(tuned, "drop")} == {"public.stis_a", "public.stis_b"}
    assert "hit USING btree (ip)" in built(tuned) and value(tuned, NEAR_HITS) == before


def test_the_planners_look_at_its_ends_is_no_use_of_an_index(tuned, send):
    assert tune(tuned, BY_OWNER)
    tuned.execute("CREATE INDEX by_price ON items (price)")
    send("SELECT sum(stock) FROM items WHERE owner_no >= 0")
    advice(tuned, ["SELECT sum(stock) FROM items WHERE price >= 0"])
    let_cycles_pass(tuned, 15)
    scans = (
        "SELECT array_agg(idx_scan) FROM pg_stat_user_indexes WHERE relname = 'items' AND indexrelname <> 'items_pkey'"
    )
    assert value(tuned, scans) == [0, 0]
    tuned.execute(BY_OWNER)
    wait_for(lambda: sorted(value(tuned, scans)) == [0, 1])
