"""How the time and memory of each function grow with its input."""

import re
import time
from pathlib import Path

from bench.workload import TAXI, load_taxi, read_workload, send
from harness.cluster import Cluster

COLUMNS = "id int PRIMARY KEY, a int, b int, c int, seen timestamp, code text"
ROWS = "SELECT n, n * 7919 % 2003, n % 97, n % 701, timestamp '2024-01-01' + n * interval '1 min', md5(n::text)"
FILTERS = [
    "a = 7",
    "b = 7 AND c = 9",
    "c IN (1, 2, 3)",
    "a BETWEEN 5 AND 9",
    "code = 'x'",
    "lower(code) = 'x'",
    "seen > '2024-01-04' ORDER BY a LIMIT 5",
    "b = 3 ORDER BY seen DESC LIMIT 5",
    "a = 1 OR c = 2",
]
CALLS = {
    "stis_recommend()": "SELECT count(*) FROM stis_recommend()",
    "stis_what_if()": "SELECT count(*) FROM stis_what_if(ARRAY['CREATE INDEX ON {index}'])",
    "stis_workload": "SELECT count(*) FROM stis_workload",
    "EXPLAIN of each": "DO $$ BEGIN EXECUTE (SELECT string_agg('EXPLAIN ' || query, ';') FROM stis_workload); END $$",
}


def many_tables(cluster: Cluster, database: str, size: int) -> None:
    """Ten distinct statements on each table."""
    tables = range(50 * size)
    create = "CREATE TABLE t{0} ({1}); INSERT INTO t{0} {2} FROM generate_series(1, 5000) n;"
    cluster.psql(database, "".join(create.format(table, COLUMNS, ROWS) for table in tables) + "VACUUM ANALYZE;")
    traffic = [f"SELECT * FROM t{table} WHERE {condition};" for table in tables for condition in FILTERS]
    traffic += [f"SELECT count(*) FROM t{t} x JOIN t{t ^ 1} y ON y.a = x.id WHERE x.c = 5;" for t in tables]
    cluster.psql(database, "SELECT stis_reset();" + "".join(traffic))


def many_partitions(cluster: Cluster, database: str, size: int) -> None:
    count = 100 * size
    partition = "CREATE TABLE t{0} PARTITION OF t FOR VALUES FROM ({1}) TO ({2});"
    script = f"CREATE TABLE t ({COLUMNS}) PARTITION BY RANGE (id);"
    script += "".join(partition.format(n, n * 3000, (n + 1) * 3000) for n in range(count))
    cluster.psql(database, f"{script} INSERT INTO t {ROWS} FROM generate_series(0::int8, {count * 3000 - 1}) n;")
    traffic = "".join(f"SELECT count(*) FROM (SELECT * FROM t WHERE {condition}) q;" for condition in FILTERS)
    cluster.psql(database, f"VACUUM ANALYZE; SELECT stis_reset(); {traffic}")


def large_tables(cluster: Cluster, database: str, size: int) -> None:
    load_taxi(cluster, database, orders=200_000 * size)
    with cluster.connect(database) as connection:
        connection.execute("SELECT stis_reset()")
        send(connection, read_workload(TAXI / "workload.sql"), share=0.01)


def measure(cluster: Cluster, database: str, query: str) -> tuple[float, float]:
    """The least of three times in seconds, and the backend's own memory at its peak in MB."""
    times, peak = [], 0
    for _ in range(3):
        with cluster.connect(database) as connection:
            status = Path(f"/proc/{connection.info.backend_pid}/status")
            start = time.perf_counter()
            connection.execute(query)
            times.append(time.perf_counter() - start)
            kilobytes = {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", status.read_text())}
            peak = max(peak, kilobytes["VmHWM"] - kilobytes["RssShmem"])
    return min(times), peak / 1024


def scale(cluster: Cluster) -> None:
    setups = {
        "500 and 5,000 statements, on 50 and 500 tables": (many_tables, "t0 (a)"),
        "100 and 1,000 partitions": (many_partitions, "t (a)"),
        "taxi with 2 and 20 million points": (large_tables, "gps_points (order_id)"),
    }
    for title, (setup, index) in setups.items():
        figures = []
        for size in 1, 10:
            with cluster.database() as database:
                cluster.psql(database, "CREATE EXTENSION stis")
                setup(cluster, database, size)
                figures.append({name: measure(cluster, database, it.format(index=index)) for name, it in CALLS.items()})
        print(f"  {title}")
        for name in CALLS:
            (small, _), (large, megabytes) = (by_call[name] for by_call in figures)
            print(
                f"    {name:18} {small:.3f} s and {large:.3f} s, {large / small:.1f}x; {megabytes:.0f} MB", flush=True
            )
