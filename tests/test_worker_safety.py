"""Safety rules: an automatic index fails no write and no migration, and the worker drops only what it built."""

import secrets

import psycopg
import pytest
from helpers import BY_OWNER, built, configure, history, let_cycles_pass, rows, settle, status, value, wait_for

from harness.clients import Clients
from harness.cluster import private_cluster

OWNER_INDEX = "items USING btree (owner_no)"
OWN = "SELECT indexname FROM pg_indexes WHERE indexname LIKE 'stis%' ORDER BY 1"


def test_no_automatic_index_fails_a_later_write(tuned, send):
    tuned.execute("""
        CREATE EXTENSION postgis;
        CREATE FUNCTION mine(int) RETURNS int IMMUTABLE LEAKPROOF LANGUAGE plpgsql AS 'BEGIN RETURN 100000 / $1; END';
        CREATE TABLE notes AS
        SELECT n, md5(n::text) AS title, n::text AS digits, n::numeric AS amount, ARRAY[n::text] AS tags,
               jsonb_build_object('k', n) AS doc, ST_Point(n / 1000.0, 1, 4326) AS shape,
               ST_Point(n / 1000.0, 1)::geography AS route,
               ST_Point(n / 1000.0, 1, 4326)::geometry(Point, 4326) AS spot, n / 1000.0::float8 AS lon
        FROM generate_series(1, 20000) n;
        ANALYZE notes""")
    near = "ST_DWithin({}::geography, 'POINT(1 1)', 10)"
    tests = [
        "title = 'a'",
        "lower(title) = 'a'",
        "title LIKE 'abc%'",
        "digits::int = 7",
        "100000 / n = 7",
        "amount = 7",
    ]
    tests += ["tags @> '{7}'", "doc @> '{\"k\": 7}'", "(doc ->> 'k')::int = 7", "mine(n) = 7", near.format("shape")]
    tests += [
        near.format("spot"),
        near.format("route"),
        near.format("ST_MakePoint(lon, lon)"),
        "ST_Transform(spot, 3857) && 'POINT(1 1)'",
    ]
    clients = send(*(f"SELECT n, title FROM notes WHERE {test}" for test in tests))
    wait_for(lambda: status(tuned).statements >= len(tests))
    tuned.execute("SELECT stis_apply()")
    wait_for(lambda: built(tuned))
    wait_for(lambda: status(tuned).worker == "idle")
    clients.mix = {}
    made = {row.definition for row in history(tuned, "create")}
    assert {"USING spgist (title)", "USING spgist (lower(title))", "USING gist (((spot)::public.geography))"} <= made
    assert any("st_makepoint" in definition for definition in made) and any("gin (doc" in it for it in made)

    noise, huge = secrets.token_hex(5000), "".join(str(secrets.randbelow(10)) for _ in range(20000))
    row = "(0, %(t)s, %(t)s, %(n)s::numeric, ARRAY[%(t)s::text], jsonb_build_object('k', %(t)s::text, %(t)s::text, 1)"
    for x in "'NaN'", "'Infinity'", "1e300", "NULL":
        shapes = f"'SRID=3857;POINT(1 1)', 'LINESTRING(0 0,180 0)', ST_Point({x}::float8, {x}::float8, 4326), {x})"
        with tuned.transaction(force_rollback=True):
            tuned.execute(f"INSERT INTO notes VALUES {row}, {shapes}", {"t": noise, "n": huge})


@pytest.mark.parametrize(
    ("change", "stays"),
    [("bigint", True), ("text", False), ("json USING to_json(owner_no)", False), ("varchar(5000)", False)],
)
def test_a_column_type_can_still_be_changed(tuned, send, change, stays):
    clients = send(BY_OWNER)
    wait_for(lambda: built(tuned))
    clients.mix, before = {}, rows(tuned, OWN)
    with tuned.transaction(force_rollback=True):
        tuned.execute(f"ALTER TABLE items ALTER owner_no TYPE {change}")
    assert rows(tuned, OWN) == before
    tuned.execute(f"ALTER TABLE items ALTER owner_no TYPE {change}")
    assert rows(tuned, OWN) == (before if stays else [])
    if not stays:
        wait_for(lambda: history(tuned, "lose"))
    if change == "text":
        tuned.execute("ANALYZE items")
        clients.mix = {"SELECT * FROM items WHERE owner_no = '7'": 1}
        wait_for(lambda: "items USING spgist (owner_no)" in built(tuned))


def test_expressions_and_extensions_do_not_block_a_migration(tuned, send, log_in):
    tuned.execute("CREATE EXTENSION pg_trgm")
    clients = send("SELECT * FROM items WHERE lower(code) = 'a'", "SELECT * FROM items WHERE state LIKE '%xyz%'")
    wait_for(lambda: len(built(tuned)) == 2)
    clients.mix = {}
    migration = "ALTER TABLE items ALTER code TYPE int USING 1"
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        log_in("stranger").execute(migration)
    tuned.execute(migration)
    tuned.execute("DROP EXTENSION pg_trgm")
    assert rows(tuned, OWN) == []


def test_partitions_that_need_it_get_it_and_new_ones_too(tuned, send):
    tuned.execute("CREATE TABLE trips (day int, rider int, note text) PARTITION BY LIST (day)")
    for day in 1, 2, 3:
        tuned.execute(f"CREATE TABLE trips_{day} PARTITION OF trips FOR VALUES IN ({day})")
    tuned.execute(
        "INSERT INTO trips SELECT n % 3 + 1, n % 5000, md5(n::text) FROM generate_series(1, 90000) n; ANALYZE trips"
    )
    send("SELECT * FROM trips WHERE day >= 2 AND rider = 7")
    wait_for(lambda: len(built(tuned)) >= 2)
    tuned.execute("CREATE TABLE trips_4 PARTITION OF trips FOR VALUES IN (4)")
    wait_for(lambda: len(built(tuned)) >= 3)
    settle(tuned, 40)
    assert sorted(name.split()[0] for name in built(tuned)) == ["trips_2", "trips_3", "trips_4"]
    assert history(tuned, "revert", "drop") == []
    tuned.execute("ALTER TABLE trips ALTER note TYPE varchar(50)")
    assert len(rows(tuned, OWN)) == 3


@pytest.mark.parametrize(
    "claim",
    [
        "SELECT stis_keep('{}')",
        "COMMENT ON INDEX {} IS 'mine now'",
        "ALTER INDEX {} RENAME TO stable",
        "ALTER TABLE items CLUSTER ON {bare}",
    ],
)
def test_an_index_that_someone_claims_is_not_dropped(tuned, send, claim):
    tuned.execute("CREATE INDEX stis_items_price_idx ON items (price); CREATE INDEX twin ON items (id)")
    send(BY_OWNER, "SELECT * FROM items WHERE code = 'a'")
    wait_for(lambda: len(built(tuned)) == 2)
    name = built(tuned)[OWNER_INDEX].index_name
    tuned.execute(claim.format(name, bare=name.removeprefix("public.")))
    configure(tuned, budget="0")
    wait_for(lambda: history(tuned, "drop"))
    let_cycles_pass(tuned, 20)
    assert [row.definition for row in history(tuned, "drop")] == ["USING spgist (code)"]
    assert value(tuned, "SELECT count(*) FROM pg_indexes WHERE tablename = 'items'") == 4


def test_ownership_and_history_outlive_a_rewrite_and_a_dump(cluster, database, tuned, send):
    send(BY_OWNER)
    wait_for(lambda: built(tuned))
    name = built(tuned)[OWNER_INDEX].index_name
    tuned.execute("VACUUM FULL items")
    tuned.execute(f"REINDEX INDEX CONCURRENTLY {name}")
    with cluster.database() as copy, cluster.connect(copy) as restored:
        cluster.psql(copy, cluster.client("pg_dump", database))
        assert history(restored)[:3] == history(tuned)[:3]
        for db in tuned, restored:
            db.execute("SELECT stis_revert(%s)", [name])
            wait_for(lambda: history(db, "revert"))  # noqa: B023
            assert rows(db, OWN) == []


def test_only_owners_direct_the_worker(tuned, send, log_in):
    stranger = log_in("stranger")
    stranger.execute("CREATE TABLE theirs AS SELECT n, md5(n::text) FROM generate_series(1, 30000) n; ANALYZE theirs")
    configure(tuned, mode="advise")
    tuned.execute(BY_OWNER)
    stranger.execute("SELECT * FROM theirs WHERE n = 1")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        stranger.execute("SELECT stis_apply()")
    tuned.execute("GRANT EXECUTE ON FUNCTION stis_apply TO stranger")
    stranger.execute("SELECT stis_apply()")
    wait_for(lambda: history(tuned, "create") and status(tuned).worker == "idle")
    assert [row.table_name for row in history(tuned, "create")] == ["public.theirs"]
    tuned.execute("SELECT stis_apply()")
    wait_for(lambda: len(history(tuned, "create")) == 2)

    own, other = (row.index_name for row in history(tuned, "create"))
    for call in f"SELECT stis_revert('{other}')", f"SELECT stis_keep('{other}')", "DELETE FROM stis_internal.stis_log":
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            stranger.execute(call)
    stranger.execute(f"SELECT stis_keep('{own}')")
    assert history(stranger)[-1].reason == "stranger called stis_keep()."


def test_a_database_owners_settings_do_not_reach_the_worker(cluster, database, tuned, send, log_in):
    owner = log_in("landlord")
    tuned.execute(f"ALTER DATABASE {database} OWNER TO landlord")
    owner.execute(f"""
        CREATE FUNCTION public.now() RETURNS timestamptz LANGUAGE plpgsql AS 'BEGIN RAISE ''reached''; END';
        ALTER DATABASE {database} SET search_path = public, pg_catalog;
        ALTER DATABASE {database} SET role = landlord; ALTER DATABASE {database} SET lock_timeout = 1""")
    tuned.execute("GRANT SELECT ON items TO landlord")
    send(BY_OWNER)
    wait_for(lambda: built(tuned))
    dump = ["-U", "landlord", "--exclude-table=items", database]
    assert "stis_internal.stis_log_rows" in cluster.client("pg_dump", *dump)


def test_event_triggers_and_a_failing_analyze_do_not_stop_it(tuned, send):
    tuned.execute("""
        CREATE TABLE audit (tag text);
        CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO audit VALUES (tg_tag); END';
        CREATE EVENT TRIGGER noted ON ddl_command_start EXECUTE FUNCTION note();
        CREATE STATISTICS broken ON (1 / (stock - 5)) FROM items""")
    send(BY_OWNER)
    wait_for(lambda: built(tuned))
    tuned.execute("SELECT stis_revert(%s)", [built(tuned)[OWNER_INDEX].index_name])
    wait_for(lambda: history(tuned, "revert"))


def test_a_standby_advises_protects_indexes_and_takes_over(own_cluster):
    settings = {"stis.naptime": "100ms", "stis.half_life": "1s"}
    own_cluster.restart(settings)
    by_price = "SELECT * FROM items WHERE price = 7"
    with private_cluster(settings, own_cluster) as standby, own_cluster.connect() as db, standby.connect() as replica:
        with Clients(own_cluster, "postgres", {BY_OWNER: 1}):
            wait_for(lambda: built(db))
        with Clients(standby, "postgres", {by_price: 1}) as clients:
            wait_for(lambda: history(db, "advise"))
            assert history(db, "advise")[0].reason.endswith("A standby may be using it.")
            assert set(built(db)) == {OWNER_INDEX} and len(history(db, "start")) == 1
            assert status(replica).worker == "standby"
            assert "(price)" in value(replica, "SELECT ddl FROM stis_recommend()")
            with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
                replica.execute("SELECT stis_apply()")

            replica.execute("SELECT pg_wal_replay_pause()")
            with Clients(own_cluster, "postgres", {"UPDATE items SET stock = 1 WHERE id = 1": 1}) as writers:
                wait_for(lambda: value(db, "SELECT replay_lag > '4 s' FROM pg_stat_replication"))
                writers.mix = {**writers.mix, "SELECT * FROM items WHERE code = 'a'": 1}
                wait_for(lambda: "to catch up" in (status(db).waiting_for or ""))
                let_cycles_pass(db, 15)
                assert len(history(db, "start")) == 1
                replica.execute("SELECT pg_wal_replay_resume()")
                wait_for(lambda: len(built(db)) == 2)

            replica.execute("SELECT pg_promote()")
            wait_for(lambda: "items USING btree (price)" in built(replica))
        assert clients.errors == []
