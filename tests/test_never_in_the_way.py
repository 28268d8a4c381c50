"""A user's statement never fails, waits or changes its result because of stis."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from helpers import BY_OWNER, advice, created, explain, rows, tune, value, wait_for, workload

from harness.cluster import installed_path

INDEX = ["CREATE INDEX imagined ON items (owner_no)"]
# IMMUTABLE, so that the planner runs it.
DURING_PLANNING = "CREATE FUNCTION folded() RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN {}; RETURN 7; END $$"
FOLDING = ["SELECT * FROM items WHERE owner_no = folded()"]


def is_as_before(db):
    state = "SELECT current_user, current_setting('transaction_read_only'), current_setting('lock_timeout')"
    return (
        db.execute(state).fetchone() == ("postgres", "off", "0")
        and explain(db, BY_OWNER).startswith("Seq Scan")
        and len(db.execute(BY_OWNER).fetchall()) == 10
    )


def test_nothing_is_left_after_an_error_in_planning(db):
    db.execute(DURING_PLANNING.format("RAISE 'broken'"))
    with db.transaction():
        assert value(db, "SELECT skipped FROM stis_what_if(%s, %s)", [INDEX, FOLDING]) == "broken"
        assert is_as_before(db)
    with pytest.raises(psycopg.errors.RaiseException):
        db.execute("SELECT stis_explain(%s, %s)", [FOLDING[0], INDEX])
    assert is_as_before(db)


@pytest.mark.parametrize("call", ["stis_what_if(%(indexes)s, %(queries)s)", "stis_recommend(queries => %(queries)s)"])
def test_nothing_is_left_after_a_cancel(cluster, database, db, call):
    # The first planning, without indexes, is let through.
    db.execute(
        DURING_PLANNING.format(
            "IF pg_advisory_unlock(2) THEN PERFORM pg_sleep(600); END IF; PERFORM pg_advisory_lock(2)"
        )
    )
    with cluster.connect(database) as other, ThreadPoolExecutor() as pool:
        running = pool.submit(db.execute, f"SELECT * FROM {call}", {"indexes": INDEX, "queries": FOLDING})
        wait_for(lambda: value(other, "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
        db.cancel()
        with pytest.raises(psycopg.errors.QueryCanceled):
            running.result()
    assert is_as_before(db)
    db.execute(BY_OWNER)
    assert any(row.query == BY_OWNER for row in workload(db))


def test_a_timeout_at_any_moment_leaves_nothing(db):
    queries = [
        f"SELECT * FROM items WHERE lower(code) = '{n}' OR owner_no = {n} ORDER BY price LIMIT 3" for n in range(3000)
    ]
    for milliseconds in [1, 2, 3, 5, 8, 13, 21, 34, 55, 89]:
        with pytest.raises(psycopg.errors.QueryCanceled), db.transaction():
            db.execute(f"SET LOCAL statement_timeout = {milliseconds}")
            advice(db, queries)
        assert is_as_before(db)


def test_a_function_that_fakes_a_cancel_spoils_only_its_own_statement(db):
    db.execute(DURING_PLANNING.format("RAISE query_canceled"))
    assert len(created(db, [*FOLDING, BY_OWNER])) == 1


def test_statements_run_during_planning_do_not_see_hypothetical_indexes(db):
    db.execute(DURING_PLANNING.format("PERFORM 1 / (count(*) = 10)::int FROM items WHERE owner_no = 7"))
    db.execute("SET plan_cache_mode = force_generic_plan")
    assert "imagined" in str(db.execute("SELECT stis_explain(%s, %s)", [FOLDING[0], INDEX]).fetchall())
    assert value(db, "SELECT folded()") == 7


def test_errors_reach_the_client_untouched(db):
    db.execute("CREATE FUNCTION add() RETURNS int LANGUAGE sql AS 'INSERT INTO items (id) VALUES (1) RETURNING id'")
    with pytest.raises(psycopg.errors.UniqueViolation) as caught:
        db.execute("SELECT add() FROM items")
    error = caught.value.diag
    assert (error.constraint_name, error.table_name, error.context) == (
        "items_pkey",
        "items",
        'SQL function "add" statement 1',
    )


def test_advice_holds_no_lock_and_gives_way_to_one(cluster, database, db):
    db.execute("CREATE TABLE busy AS TABLE items; ANALYZE busy")
    queries = ["UPDATE items SET stock = 1 WHERE owner_no = 7", "SELECT * FROM busy WHERE owner_no = 7"]
    with cluster.connect(database) as other, other.transaction(), db.transaction():
        other.execute("LOCK busy")
        assert len(created(db, queries)) == 1
        other.execute("LOCK items NOWAIT")
    assert db.notices == ["skipped a statement: canceling statement due to lock timeout"]


def test_a_very_deep_expression_still_runs(db):
    assert value(db, f"SELECT id{' + 1' * 2500} FROM items WHERE id = 1") == 2501


def test_a_full_store_keeps_the_heavy_statements_and_fails_none(own_cluster):
    own_cluster.restart({"stis.max_statements": 100})

    def flood(column):
        with own_cluster.connect() as db:
            for n in range(600):
                columns = ", ".join("id" if n >> bit & 1 else column for bit in range(10))
                assert db.execute(f"SELECT {columns} FROM items WHERE id = 1 /* {'x' * 9 * n} */").rowcount == 1

    with own_cluster.connect() as db, ThreadPoolExecutor() as pool:
        db.execute("SELECT pg_sleep(0.1) FROM items WHERE owner_no = 7")
        list(pool.map(flood, ["stock", "price", "code"]))
        (status,) = rows(db, "SELECT * FROM stis_status")
        assert status.statements <= 104
        assert status.statements + status.statements_evicted + status.samples_dropped >= 1790
        assert created(db) == ["public.items USING btree (owner_no)"]


@pytest.mark.skipif(not (installed_path("--pkglibdir") / "hypopg.so").exists(), reason="conda-forge has no HypoPG")
@pytest.mark.parametrize("libraries", ["stis, pg_stat_statements, hypopg", "hypopg, pg_stat_statements, stis"])
def test_beside_pg_stat_statements_and_hypopg(own_cluster, libraries):
    own_cluster.restart({"shared_preload_libraries": libraries, "pg_stat_statements.track_planning": "on"})
    with own_cluster.connect() as db:
        db.execute("CREATE EXTENSION pg_stat_statements; CREATE EXTENSION hypopg")
        theirs = value(db, "SELECT indexname FROM hypopg_create_index('CREATE INDEX ON items (owner_no)')")
        for _ in range(3):
            db.execute(BY_OWNER)
        assert [row.calls for row in workload(db)] == [3]
        assert created(db) == ["public.items USING btree (owner_no)"]
        assert theirs in explain(db, BY_OWNER)
        assert "imagined" in str(db.execute("SELECT stis_explain(%s, %s)", [BY_OWNER, INDEX]).fetchall())
        counted = "SELECT calls FROM pg_stat_statements WHERE query = 'SELECT * FROM items WHERE owner_no = $1'"
        assert value(db, counted) == 3


def test_capture_starts_afresh_after_a_crash(own_cluster):
    for _ in range(2):
        with own_cluster.connect() as db, own_cluster.connect() as bystander:
            db.execute(BY_OWNER)
            assert [row.calls for row in workload(db)] == [1]
            os.kill(db.info.backend_pid, signal.SIGKILL)
            with pytest.raises(psycopg.OperationalError):
                bystander.execute("SELECT pg_sleep(60)")
        own_cluster.wait_until_ready()
    with own_cluster.connect() as db:
        assert workload(db) == []
        db.execute(BY_OWNER)
        assert len(created(db)) == 1


def test_a_column_swapped_during_sampling_is_not_misread(cluster, database, db):
    db.execute("""
        CREATE TABLE tagged AS SELECT 1 AS id, ARRAY[1] AS tags, 8 AS other;
        CREATE FUNCTION held(int) RETURNS int[] IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN PERFORM set_config(''lock_timeout'', ''0'', true), pg_advisory_xact_lock(1); RETURN ARRAY[1]; END'""")
    swap = "ALTER TABLE tagged RENAME tags TO old; ALTER TABLE tagged RENAME other TO tags"
    with cluster.connect(database) as gate, cluster.connect(database) as migration, ThreadPoolExecutor() as pool:
        gate.execute("SELECT pg_advisory_lock(1)")
        waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        asked = pool.submit(
            db.execute, "SELECT stis_explain('SELECT', ARRAY['CREATE INDEX ON tagged USING gin (held(id), tags)'])"
        )
        wait_for(lambda: value(gate, waiting) == 1)
        pool.submit(migration.execute, swap)
        wait_for(lambda: value(gate, waiting) == 2)
        gate.execute("SELECT pg_advisory_unlock(1)")
        with pytest.raises(psycopg.errors.ObjectInUse):
            asked.result()


def test_the_workload_joins_to_pg_stat_statements_which_sees_nothing_of_the_worker(own_cluster):
    settings = {"shared_preload_libraries": "pg_stat_statements, stis", "pg_stat_statements.track": "all"}
    own_cluster.restart(settings)
    with own_cluster.connect() as db:
        db.execute("CREATE EXTENSION pg_stat_statements; SELECT pg_stat_statements_reset()")
        db.execute("SET pg_stat_statements.track = top")
        assert tune(db, BY_OWNER)
        joined = "SELECT w.query, s.calls FROM stis_workload w JOIN pg_stat_statements s USING (queryid)"
        assert rows(db, joined) == [(BY_OWNER, 5)]
        assert not rows(db, "SELECT query FROM pg_stat_statements WHERE NOT toplevel OR query ~ 'CONCURRENTLY'")


def test_hypopg_keeps_its_whole_range_of_oids(db):
    last = "SELECT relname FROM pg_class WHERE oid < 16384 ORDER BY oid DESC LIMIT 1"
    for _ in range(3):
        assert not value(db, last).startswith("stis")
        db.execute("DROP EXTENSION stis; CREATE EXTENSION stis")
