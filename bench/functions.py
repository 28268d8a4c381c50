"""Every SQL function and view, on a small input and on one ten times as large."""

import time
from collections.abc import Iterator
from contextlib import ExitStack

from bench.scale import COLUMNS, FILTERS, ROWS
from bench.workload import SERVER_SETTINGS
from harness.cluster import Cluster, Connection, private_cluster
from harness.shards import add_server, add_shard

TABLES, ROWS_TO_ESTIMATE, ITEMS, DELIVERIES, SHARDS = 10, 100_000, 20_000, 400, 1
QUERY = "SELECT * FROM t0 WHERE a = 7"
AN_INDEX = "(SELECT min(index_name)::regclass FROM stis_indexes WHERE state IN ('trial', 'active'))"
# Each call is rolled back.
REPEATED = {
    "stis_workload": "TABLE stis_workload",
    "stis_what_if()": "SELECT stis_what_if('{CREATE INDEX ON t0 (a)}')",
    "stis_explain()": f"SELECT stis_explain('{QUERY}', '{{CREATE INDEX ON t0 (a)}}')",
    "stis_status": "TABLE stis_status",
    "stis_nodes": "TABLE stis_nodes",
    "stis_apply()": "SELECT stis_apply()",
    "stis_send()": "SELECT stis_send('uplink', 'x')",
    "stis_send_batch(), 100": "SELECT stis_send_batch('uplink', array_fill('x'::bytea, '{100}'))",
    "stis_next()": "SELECT stis_next('uplink')",
    "stis_next() and stis_ack()": "SELECT stis_ack(id) FROM stis_next('uplink')",
    "stis_next() and stis_ack_batch(), 100": "SELECT stis_ack_batch(array_agg(id)) FROM stis_next('uplink', 100)",
    "stis_next() and stis_retry()": "SELECT stis_retry(id) FROM stis_next('uplink')",
    "stis_access()": "SELECT stis_access('uplink', '1')",
    "stis_queue": "TABLE stis_queue",
    "stis_set_aside": "TABLE stis_set_aside",
    "stis_drop_channel()": "SELECT stis_drop_channel('uplink')",
}
ONCE = {
    "stis_recommend()": "SELECT stis_recommend()",
    "stis_recommend_all()": "SELECT stis_recommend_all()",
    "stis_report()": "SELECT stis_report()",
    "stis_train()": "SELECT stis_train()",
    "stis_train_channel()": "SELECT stis_train_channel('uplink')",
}
AFTER_BUILDS = {
    "stis_indexes": "TABLE stis_indexes",
    "stis_history": "TABLE stis_history",
    "stis_revert()": f"SELECT stis_revert({AN_INDEX})",
    "stis_keep()": f"SELECT stis_keep({AN_INDEX})",
    "stis_approx()": "SELECT stis_approx('SELECT avg(a) FROM big WHERE b < 50')",
    "stis_approx_models": "TABLE stis_approx_models",
    "stis_approx_drop()": "SELECT stis_approx_drop('big')",
    "stis_reset()": "SELECT stis_reset()",
}


def fill(cluster: Cluster, connection: Connection, size: int) -> None:
    table = f"CREATE TABLE {{0}} ({COLUMNS}); INSERT INTO {{0}} {ROWS} FROM generate_series(1::int8, {{1}}) n"
    for number in range(TABLES * size):
        connection.execute(table.format(f"t{number}", 5000))
    connection.execute(table.format("big", ROWS_TO_ESTIMATE * size))
    connection.execute(f"""
        SELECT count(stis_send('uplink', repeat('x', n % 900)::bytea, (n % {10 * size})::text))
        FROM generate_series(1, {ITEMS * size}) n;
        SELECT count(stis_ack(id)) FROM stis_next('uplink', {DELIVERIES * size});
        SELECT count(stis_retry(id)) FROM stis_next('uplink', {100 * size});
        SET stis.max_tries = 1; SELECT count(*) FROM stis_next('uplink'); RESET stis.max_tries""")
    connection.execute("VACUUM ANALYZE")
    connection.execute("SELECT stis_reset()")
    cluster.psql(connection.info.dbname, traffic(size))


def traffic(size: int) -> str:
    return "".join(f"SELECT * FROM t{number} WHERE {it};" for number in range(TABLES * size) for it in FILTERS)


def milliseconds(connection: Connection, query: str, times: int) -> float:
    def once() -> float:
        with connection.transaction(force_rollback=True):
            start = time.perf_counter()
            connection.execute(query)
            return (time.perf_counter() - start) * 1000

    return min(once() for _ in range(times))


def figures(cluster: Cluster, size: int) -> Iterator[tuple[str, float]]:
    with ExitStack() as stack:
        connection = stack.enter_context(cluster.connect(stack.enter_context(cluster.database())))
        connection.execute("CREATE EXTENSION stis; CREATE TABLE spread (id int) PARTITION BY LIST (id)")
        for number in range(SHARDS * size):
            add_shard(connection, "spread", f"IN ({number})", cluster, stack.enter_context(cluster.database()))
        fill(cluster, connection, size)
        yield from ((name, milliseconds(connection, query, 5)) for name, query in REPEATED.items())
        yield from ((name, milliseconds(connection, query, 1)) for name, query in ONCE.items())
        start = time.perf_counter()
        connection.execute("SELECT stis_approx_train('big', '{a, b}')")
        yield "stis_approx_train()", (time.perf_counter() - start) * 1000
        connection.execute("SELECT stis_apply()")
        while not connection.execute("SELECT FROM stis_status WHERE worker = 'idle' AND used_bytes > 0").rowcount:
            time.sleep(0.5)
        yield from (
            (name, milliseconds(connection, query, 1 if "reset" in name else 5)) for name, query in AFTER_BUILDS.items()
        )
        standby = stack.enter_context(private_cluster(SERVER_SETTINGS, cluster))
        standby.psql(connection.info.dbname, traffic(size))
        add_server(connection, "replica", standby, connection.info.dbname)
        yield "stis_add_standby()", milliseconds(connection, "SELECT stis_add_standby('replica')", 5)
        connection.execute("SELECT stis_add_standby('replica')")
        yield "stis_remove_standby()", milliseconds(connection, "SELECT stis_remove_standby('replica')", 5)


def table(cluster: Cluster) -> None:
    """By turns, since the machine's speed drifts."""
    for (name, small), (_, large) in zip(figures(cluster, 1), figures(cluster, 10), strict=True):
        print(f"  {name:40}{small:10.2f} ms{large:10.2f} ms{large / small:6.1f}x", flush=True)
