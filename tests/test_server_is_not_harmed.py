"""stis crashes nothing, and leaves a user's session and statements as they would be without it."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import BY_OWNER, advice, created, rows, send_item, status, value, wait_for, workload
from psycopg import errors

from harness.cluster import SERVER_USER, child_processes, private_cluster
from harness.shards import add_server

# In a container the postmaster is process 1, and so the parent of every orphan.
ADOPT_ORPHANS = "import ctypes; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)"
EXPLAINING = {
    "shared_preload_libraries": "stis,auto_explain",
    "auto_explain.log_min_duration": 0,
    "auto_explain.log_verbose": "on",
    "auto_explain.log_analyze": "on",
    "auto_explain.log_nested_statements": "on",
    "stis.naptime": "100ms",
}


def test_a_named_standby_beside_auto_explain_and_under_serializable(own_cluster):
    own_cluster.restart(EXPLAINING)
    with private_cluster({}, own_cluster) as standby, own_cluster.connect() as db:
        add_server(db, "replica", standby, "postgres")
        db.execute("SELECT stis_add_standby('replica')")
        looked = status(db).last_look
        wait_for(lambda: status(db).last_look != looked)
        db.execute("SET default_transaction_isolation = serializable")
        assert rows(db, "SELECT error, worker FROM stis_nodes WHERE node = 'replica'") == [(None, "standby")]
    assert not own_cluster.has_crashed()


def test_ending_a_training_in_a_container(own_cluster):
    own_cluster.restart({}, ADOPT_ORPHANS)
    with own_cluster.connect() as db, own_cluster.connect() as client, ThreadPoolExecutor() as pool:
        pid = client.info.backend_pid
        pool.submit(client.execute, "SELECT stis_train(queries => %s)", [[BY_OWNER]])
        wait_for(lambda: child_processes(pid))
        (trainer,) = child_processes(pid)
        db.execute("SELECT pg_terminate_backend(%s, 10000)", [pid])
        wait_for(lambda: not Path(f"/proc/{trainer}").exists())
        db.execute("SELECT pg_sleep(0.5)")
    assert not own_cluster.has_crashed()


def short_of_memory(client, spare_kb):
    pid = client.info.backend_pid
    limit = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * 4096 + spare_kb * 1024
    subprocess.run(["prlimit", f"--pid={pid}", f"--as={limit}"], user=SERVER_USER, check=True)


def test_when_memory_runs_out_capture_drops_its_sample_and_a_call_fails_alone(own_cluster):
    long_query = f"SELECT count(*) FROM items WHERE id = 1 /*{'x' * 900_000}*/ AND stock < 9"
    with own_cluster.connect() as db:
        for spare_kb in range(1000, 9000, 500):
            with own_cluster.connect() as client, suppress(errors.OutOfMemory):
                client.execute("SELECT stis_reset(), count(*) FROM items")
                short_of_memory(client, spare_kb)
                client.execute(long_query)
        assert status(db).samples_dropped > 0 and "out of memory in stis" not in own_cluster.read_log()

        for _ in range(4):
            db.execute(long_query)
        for spare_kb in range(500, 9000, 500):
            with own_cluster.connect() as client, suppress(errors.OutOfMemory):
                short_of_memory(client, spare_kb)
                client.execute("SELECT count(*) FROM stis_recommend()")
        assert "out of memory in stis" in own_cluster.read_log() and workload(db)
    assert not own_cluster.has_crashed()


@pytest.mark.parametrize("extension", ["", "DROP EXTENSION stis"])
@pytest.mark.parametrize("statement", ["CREATE INDEX ON items (price)", "ALTER TABLE items ALTER stock TYPE bigint"])
def test_an_event_trigger_refuses_before_any_lock_is_awaited(cluster, database, db, extension, statement):
    db.execute(f"""{extension}; SET lock_timeout = '1s';
        CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'no'; END$$;
        CREATE EVENT TRIGGER zz_guard ON ddl_command_start EXECUTE FUNCTION refuse()""")
    with cluster.connect(database) as writer, writer.transaction(), pytest.raises(errors.RaiseException):
        writer.execute("INSERT INTO items VALUES (0)")
        db.execute(statement)


def test_a_silent_shard_does_not_hang_the_status(db):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        db.execute(f"""CREATE EXTENSION postgres_fdw; CREATE TABLE t (a int) PARTITION BY LIST (a);
            CREATE SERVER shard FOREIGN DATA WRAPPER postgres_fdw
                OPTIONS (host '127.0.0.1', port '{silent.getsockname()[1]}');
            CREATE USER MAPPING FOR postgres SERVER shard;
            CREATE FOREIGN TABLE t1 PARTITION OF t FOR VALUES IN (1) SERVER shard""")
        with ThreadPoolExecutor() as pool:
            error = pool.submit(value, db, "SELECT error FROM stis_nodes WHERE node = 'shard'")
            with silent:
                assert error.result(60)


def test_a_deep_statement_obeys_the_timeout_with_backtraces_on(own_cluster):
    own_cluster.restart({"statement_timeout": "2s"}, "os.environ['RUST_BACKTRACE'] = '1'")
    condition = "".join(f"(stock = {n} {'AND' if n % 2 else 'OR'} " for n in range(1500)) + "id = 1" + ")" * 1500
    with own_cluster.connect() as db:
        db.pgconn.send_query(
            f"SELECT FROM stis_recommend(queries => ARRAY['SELECT FROM items WHERE {condition}'])".encode()
        )
        wait_for(lambda: db.pgconn.consume_input() or not db.pgconn.is_busy(), 15)
        db.pgconn.finish()


def test_the_queue_leaves_lastval_alone(db):
    db.execute("CREATE TABLE sale (id serial); SELECT setval('sale_id_seq', 1000); INSERT INTO sale DEFAULT VALUES")
    assert [send_item(db, b""), send_item(db, b"")] == [1, 2]
    db.execute("SELECT stis_access('uplink', 'tracks')")
    assert value(db, "SELECT lastval()") == 1001


def test_another_sessions_custom_setting_is_not_left_defined(cluster, database, db):
    with cluster.connect(database) as tenant:
        tenant.execute("SET app.tenant = '7'")
        tenant.execute("SELECT * FROM items WHERE owner_no = current_setting('app.tenant')::int")
    for _ in range(2):
        assert created(db) == ["public.items USING btree (owner_no)"]
        assert value(db, "SELECT current_setting('app.tenant', true)") is None
    db.execute("SET app.tenant = '8'")
    assert created(db) and value(db, "SELECT current_setting('app.tenant')") == "8"


def test_a_conflict_with_recovery_cancels_the_call_and_keeps_the_connection(own_cluster):
    own_cluster.psql(
        "postgres",
        "CREATE FUNCTION slow() RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(20); RETURN 1; END'",
    )
    with (
        private_cluster({"max_standby_streaming_delay": "100ms"}, own_cluster) as standby,
        ThreadPoolExecutor() as pool,
    ):
        reader, watcher = standby.connect(), standby.connect()
        call = pool.submit(advice, reader, ["SELECT * FROM items WHERE stock = slow()"])
        wait_for(lambda: rows(watcher, "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
        own_cluster.psql("postgres", "ALTER TABLE items ADD extra int")
        with pytest.raises(errors.SerializationFailure, match="canceling statement"):
            call.result()
        assert value(reader, "SELECT 1")


WRITES = [
    "INSERT INTO sale (note, amount) VALUES ('a', n), ('b', 2)",
    "INSERT INTO sale (amount) SELECT stock FROM items WHERE id = n",
    "INSERT INTO big_sale (amount) VALUES (n), (7)",
    "UPDATE big_sale SET note = 'a' WHERE amount = n",
    "UPDATE big_sale SET note = 'a' WHERE id = n",
    "DELETE FROM big_sale WHERE amount = n",
    "WITH gone AS (DELETE FROM big_sale WHERE id = n RETURNING id) SELECT count(*) FROM gone",
]


def test_writes_inside_begin_atomic_are_captured_as_they_were_written(db, log_in):
    clerk = log_in("clerk")
    db.execute(f"""CREATE TABLE sale (id int GENERATED ALWAYS AS IDENTITY, amount int,
        twice int GENERATED ALWAYS AS (2 * amount) STORED, note text);
        INSERT INTO sale (amount) SELECT generate_series(1, 30000); ANALYZE sale;
        CREATE VIEW big_sale AS SELECT note, amount, id FROM sale WHERE amount > 5;
        GRANT ALL ON big_sale, items TO clerk; GRANT INSERT ON sale TO clerk;
        CREATE FUNCTION work(n int) RETURNS bigint BEGIN ATOMIC {"; ".join(WRITES)}; END; SELECT stis_reset()""")
    clerk.execute("SELECT work(77)")
    assert [row.skipped for row in rows(db, "SELECT * FROM stis_what_if()")] == [None] * len(WRITES)
    assert "public.sale USING btree (amount)" in created(db)
