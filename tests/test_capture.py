import psycopg
import pytest
from helpers import BY_OWNER, advice, created, rows, value, wait_for, workload

ON_OWNER = "public.items USING btree (owner_no"


def only_advice_is_owner_index(db):
    indexes = created(db)
    return len(indexes) == 1 and indexes[0].startswith(ON_OWNER) and db.notices == []


def test_each_kind_of_statement_is_counted_with_its_rows_and_columns(db):
    merge = "MERGE INTO items USING (VALUES (5)) v (n) ON id = n WHEN MATCHED THEN UPDATE SET price = 1"
    expected = {
        "DELETE FROM items WHERE id <= 3": (3, []),
        "INSERT INTO items (id) VALUES (-1), (-2)": (2, []),
        merge: (1, ["price"]),
        BY_OWNER: (0, []),
        "UPDATE items SET stock = 1, state = 'x' WHERE id BETWEEN 10 AND 19": (10, ["state", "stock"]),
    }
    for statement in expected:
        db.execute(statement)
    with db.cursor().copy("COPY items (id) FROM STDIN") as load:
        load.write("-7\n-8\n-9\n-10\n")
    expected["COPY items (id) FROM STDIN"] = (4, [])
    captured = workload(db)
    assert {row.query: (row.rows_written, row.columns_updated) for row in captured} == expected
    assert all(row.calls == 1 and row.total_ms > 0 for row in captured)
    assert [row.skipped for row in rows(db, "SELECT * FROM stis_what_if()")] == [None] * 6


@pytest.mark.parametrize(
    "spellings",
    [
        ["owner_no = 1", "OWNER_NO=2 -- a comment", "owner_no = 5000000000", "owner_no = '3'"],
        ["owner_no IN (1)", "owner_no IN (1, 2)", "owner_no IN (1, 2, 3, 4)", "owner_no = ANY ('{7}')"],
        ["code IN ('a')", "code IN ('a', 'b', 'c')", "code = ANY (ARRAY['d', 'e'])"],
        ["price > 1", "price > 2.5", "price > -3"],
        ["(id, stock) IN ((1, 2))", "(id, stock) IN ((1, 2), (3, 4), (5, 6))"],
        ["id IN (VALUES (1), (2))", "id IN (VALUES (1), (2), (3))"],
    ],
)
def test_statements_that_differ_only_in_constants_are_one(db, spellings):
    for condition in spellings:
        db.execute(f"SELECT id FROM items WHERE {condition}")
    assert [row.calls for row in workload(db)] == [len(spellings)]


def test_statements_that_differ_otherwise_are_not(db):
    tails = ["", "LIMIT 1", "ORDER BY id", "ORDER BY id DESC", "ORDER BY stock", "FOR UPDATE"]
    tails += [f"WHERE {it}" for it in ["id = 1", "id < 1", "1 < id", "stock = 1", "id IS NULL", "id IS NOT NULL"]]
    tails += [
        f"WHERE {it}" for it in ["id = 1 AND stock = 1", "id = 1 OR stock = 1", "lower(code) = ''", "upper(code) = ''"]
    ]
    for tail in tails:
        db.execute(f"SELECT id FROM items {tail}")
    assert len(workload(db)) == len(tails)


def test_extended_protocol_keeps_recent_values(db):
    for owner, code in [(1, "a"), (2, None), (3, "it's")]:
        db.execute("SELECT * FROM items WHERE owner_no = %s AND code IS DISTINCT FROM %s::text", [owner, code])
    (row,) = workload(db)
    assert row.parameters == ["$1 = '3', $2 = 'it''s'", "$1 = '2', $2 = NULL", "$1 = '1', $2 = 'a'"]
    assert only_advice_is_owner_index(db)


def test_a_cached_generic_plan_is_counted_even_after_a_reset(db):
    db.execute("SET plan_cache_mode = force_generic_plan")
    db.execute("SELECT 1; PREPARE find (int) AS SELECT * FROM items WHERE owner_no = $1; EXECUTE find(0)")
    db.execute("SELECT stis_reset()")
    for owner in range(20):
        db.execute(f"EXECUTE find({owner})")
    assert value(db, "SELECT generic_plans FROM pg_prepared_statements") == 21
    assert [row.calls for row in workload(db)] == [20]
    assert only_advice_is_owner_index(db)


def test_a_cursor_is_one_call_and_keeps_only_its_own_text(db):
    db.execute(f"BEGIN; SELECT 'secret'; DECLARE c CURSOR FOR {BY_OWNER}; FETCH 1 c; FETCH 1 c; FETCH ALL c; COMMIT")
    assert [(row.query, row.calls) for row in workload(db)] == [(f"DECLARE c CURSOR FOR {BY_OWNER}", 1)]
    assert only_advice_is_owner_index(db)


@pytest.mark.parametrize(
    "body",
    [
        "plpgsql AS 'DECLARE n int; BEGIN SELECT max(code) IS NULL INTO ok FROM items WHERE owner_no = who; END'",
        "plpgsql AS 'BEGIN PERFORM code FROM items WHERE owner_no = $1; END'",
        "plpgsql AS 'BEGIN ok := (SELECT max(code) FROM items WHERE owner_no = f.who) IS NULL; END'",
        "plpgsql AS 'BEGIN ok = (SELECT max(code) FROM items WHERE owner_no = who) IS NULL; END'",
        "plpgsql AS 'BEGIN IF 0 < (SELECT count(code) FROM items WHERE owner_no = who) THEN END IF; END'",
        "plpgsql AS 'DECLARE r record; BEGIN SELECT who AS w INTO r; FOR r IN SELECT * FROM items WHERE owner_no = r.w LOOP END LOOP; END'",  # noqa: E501
        "plpgsql AS 'BEGIN EXECUTE ''SELECT * FROM items WHERE owner_no = $1'' USING who; END'",
        "sql AS 'SELECT 1; SELECT max(code) IS NULL FROM items WHERE owner_no = who'",
        "sql BEGIN ATOMIC SELECT max(code) IS NULL FROM items WHERE owner_no = who; END",
    ],
)
def test_statements_inside_functions(db, body):
    db.execute(f"CREATE FUNCTION f(who int, OUT ok boolean) LANGUAGE {body}")
    db.execute("SELECT f(n) FROM generate_series(1, 12) n")
    (row,) = workload(db)
    assert row.calls == 12
    assert "'4'" in row.parameters[0]
    assert only_advice_is_owner_index(db)


def test_a_foreign_key_check_is_traffic(db):
    db.execute("CREATE TABLE owners AS SELECT generate_series(0, 4000) AS no; ALTER TABLE owners ADD PRIMARY KEY (no)")
    db.execute("ALTER TABLE items ADD FOREIGN KEY (owner_no) REFERENCES owners; ANALYZE; SELECT stis_reset()")
    db.execute("DELETE FROM owners WHERE no = 4000")
    assert only_advice_is_owner_index(db)


def test_nested_time_is_counted_once(db):
    db.execute("CREATE FUNCTION slow() RETURNS void LANGUAGE sql AS 'SELECT pg_sleep(1) FROM items WHERE id = 2'")
    db.execute("SELECT slow() FROM items WHERE id = 1")
    inner, outer = workload(db)
    assert inner.total_ms >= 1000 > outer.total_ms


def test_parallel_workers_and_plain_explain_are_not_calls(db):
    db.execute(f"SET {'force_parallel_mode' if db.info.server_version < 160000 else 'debug_parallel_query'} = on")
    db.execute(f"EXPLAIN {BY_OWNER}; {BY_OWNER}; SELECT count(*) FROM pg_class")
    advice(db)
    assert [row.calls for row in workload(db)] == [1]


def test_a_long_text_is_kept_whole_or_skipped_with_the_reason(db):
    padded = f"SELECT * FROM items WHERE code <> '{'é' * 300_000}' AND owner_no = 7"
    db.execute(padded)
    assert value(db, "SELECT query FROM stis_workload") == padded
    assert only_advice_is_owner_index(db)
    db.execute(f"SELECT id FROM items WHERE code = '{'é' * 600_000}'")
    assert len(created(db)) == 1
    assert db.notices == ["skipped a statement: it is longer than the 1 MB that capture keeps"]


def test_a_value_whose_type_has_changed_is_not_misread(db):
    db.execute("CREATE TYPE pair AS (a int, b int)")
    db.execute(
        "CREATE FUNCTION f(p pair) RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM items WHERE owner_no = p.a'"
    )
    db.execute("SELECT f((7, 1000000))")
    db.execute("ALTER TYPE pair ALTER ATTRIBUTE b TYPE text")
    assert workload(db)[0].parameters == ["p.a = ?"]
    assert only_advice_is_owner_index(db)


def test_a_statement_that_always_fails_is_still_traffic(db):
    with pytest.raises(psycopg.errors.DivisionByZero):
        db.execute("SELECT 1 / (stock - 5) FROM items WHERE owner_no = 7")
    assert [(row.calls, row.mean_ms) for row in workload(db)] == [(1, None)]
    assert only_advice_is_owner_index(db)


def test_planning_again_uses_the_statements_settings_and_not_the_callers(cluster, database, db):
    with cluster.connect(database) as other:
        other.execute("SET seq_page_cost = 100; SET app.owner = 7")
        other.execute("SELECT * FROM items WHERE owner_no = current_setting('app.owner')::int")
    db.execute("SET enable_seqscan = off; CREATE TEMP TABLE items (owner_no int)")
    assert 30_000 < value(db, "SELECT cost_before FROM stis_what_if()") < 100_000
    assert only_advice_is_owner_index(db)


def test_reset_forgets_only_this_database(cluster, db):
    with cluster.database() as name, cluster.connect(name) as other:
        other.execute("CREATE EXTENSION stis; CREATE TABLE t (); SELECT FROM t")
        db.execute(BY_OWNER)
        assert len(workload(db)) == 1
        db.execute("SELECT stis_reset()")
        assert (len(workload(db)), len(workload(other))) == (0, 1)


def test_traffic_survives_a_clean_restart(own_cluster):
    with own_cluster.connect() as db:
        db.execute("SELECT * FROM items WHERE owner_no = %s", [7])
        (before,) = workload(db)
    own_cluster.restart({})
    with own_cluster.connect() as db:
        (after,) = workload(db)
        unstored = {"recent_calls": 0, "recent_ms": 0, "queryid": None}
        assert after._replace(**unstored) == before._replace(**unstored)
        assert created(db)[0].startswith(ON_OWNER)


def test_a_damaged_file_is_set_aside(own_cluster):
    own_cluster.psql("postgres", BY_OWNER)
    own_cluster.stop()
    saved = own_cluster.data / "pg_stat" / "stis.stat"
    saved.write_bytes(saved.read_bytes()[:-1])
    own_cluster.start({})
    assert own_cluster.psql("postgres", "SELECT count(*) FROM stis_workload") == "0\n"
    assert "it is damaged" in own_cluster.read_log()
    assert saved.with_name("stis.stat.unreadable").exists()


def test_old_traffic_fades(own_cluster):
    own_cluster.restart({"stis.half_life": "1s"})
    with own_cluster.connect() as db:
        db.execute(BY_OWNER)
        wait_for(lambda: value(db, "SELECT count(*) FROM stis_workload WHERE recent_calls >= 0.5") == 0)
        assert all(row.calls == 1 for row in workload(db))
