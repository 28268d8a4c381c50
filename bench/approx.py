"""stis_approx(): coverage, width and speed, beside plain samples."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

from bench.aggregates import DATA, Answer, Cell, Data, Query, Tally, by_sample, by_stis, exact, random_queries
from bench.workload import load_real
from harness.cluster import Cluster, Connection
from harness.shards import add_shard

QUERIES = 500
Way = Callable[[Connection, Query, str, Tally, bool], Answer]
Truths = dict[Query, dict[Cell, float]]


def scalar(connection: Connection, sql: str) -> float:
    return float(connection.execute(sql).fetchall()[0][0])


def train(connection: Connection, data: Data, table: str) -> int:
    query = "SELECT seconds, table_rows, size_bytes, coverage FROM stis_approx_train(%s, %s, %s)"
    parts = connection.execute(query, [table, data.columns, data.group_by]).fetchall()
    for seconds, rows, size, coverage in parts:
        print(f"  trained on {rows} rows in {seconds:.0f} s: {size / 2**20:.2f} MB, own coverage {coverage:.3f}")
    return int(parts[0][2])


def report(connection: Connection, name: str, way: Way, table: str, truths: Truths) -> Tally:
    tally, rows = Tally(), scalar(connection, f"SELECT count(*) FROM {table}")
    for query, truth in truths.items():
        is_broad = sum(value for (_, at), value in truth.items() if at == 0) >= 0.05 * rows
        tally.add(query, truth, way(connection, query, table, tally, is_broad), is_broad)
    print(f"  {name:28}{tally}", flush=True)
    return tally


def truths_of(connection: Connection, queries: list[Query], table: str) -> Truths:
    return {query: exact(connection, query, table) for query in queries}


def median_ms(connection: Connection, statements: list[tuple[str, list[str] | None]]) -> float:
    times = []
    for sql, values in statements:
        start = time.perf_counter()
        connection.execute(sql, values)
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def share_in_time(connection: Connection, queries: list[Query], source: str, ms: float) -> float:
    """The largest that `source` can sample in that time. If none is fast enough, that which takes twice the least."""

    def time_of(share: float) -> float:
        return median_ms(connection, [(query.sql(source.format(100 * share)), None) for query in queries[:9]])

    low, high, least = 1e-4, 0.99, time_of(1e-4)
    for _ in range(8):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if time_of(middle) <= (ms if least < ms else 2 * least) else (low, middle)
    return low


def side_by_side(connection: Connection, data: Data, truths: Truths) -> None:
    table, size = data.table, train(connection, data, data.table)
    own = report(connection, "stis", by_stis, table, truths)
    with connection.transaction(force_rollback=True):
        connection.execute("SET stis.leave_out = calibration")
        report(connection, "uncalibrated", by_stis, table, truths)
    for method in "SYSTEM", "BERNOULLI":
        source = f"{table} TABLESAMPLE {method} ({{}})"
        share = share_in_time(connection, list(truths), source, statistics.median(own.ms))
        report(connection, f"{method} {share:.2%}", by_sample(source.format(100 * share), share), table, truths)
    select = f"SELECT {', '.join(data.columns + data.group_by)} FROM {table}"
    connection.execute(f"CREATE TABLE whole AS {select}")
    share = min(0.99, size / scalar(connection, "SELECT pg_relation_size('whole')"))
    connection.execute(f"DROP TABLE whole; CREATE TABLE stored AS {select} TABLESAMPLE BERNOULLI ({100 * share})")
    report(connection, f"stored sample {share:.2%}", by_sample("stored", share), table, truths)


def on_shards(cluster: Cluster, connection: Connection, truths: Truths) -> None:
    connection.execute("CREATE TABLE sharded (LIKE pickups) PARTITION BY RANGE (pickup_time)")
    with cluster.database() as first, cluster.database() as second:
        for database, days in (
            (first, "FROM (MINVALUE) TO ('2014-04-12')"),
            (second, "FROM ('2014-04-12') TO (MAXVALUE)"),
        ):
            cluster.psql(database, "CREATE EXTENSION postgis")
            add_shard(connection, "sharded", days, cluster, database)
        connection.execute("INSERT INTO sharded TABLE pickups")
        connection.execute("SELECT postgres_fdw_disconnect_all()")
        train(connection, DATA["nyc_uber_pickups"], "sharded")
        report(connection, "two shards", by_stis, "sharded", truths)


def after_appending(connection: Connection, queries: list[Query]) -> None:
    """The new rows are further north-east, at other hours, and of one base."""
    moved = """INSERT INTO pickups SELECT pickup_time + interval '9 hours', 'B02512',
                   ST_Translate(place::geometry, 0.02, 0.03) FROM pickups WHERE pickup_time < '2014-04-20' LIMIT {}"""
    rows = scalar(connection, "SELECT count(*) FROM pickups")
    for name, share in ("a twentieth more rows", 1 / 20), ("a third more rows", 1 / 3 - 1 / 20):
        connection.execute(moved.format(round(rows * share)))
        report(connection, name, by_stis, "pickups", truths_of(connection, queries, "pickups"))


def quality(cluster: Cluster, folder: Path) -> None:
    """`folder` holds the three public data sets."""
    for name, data in DATA.items():
        print(name)
        with cluster.database() as database, cluster.connect(database) as connection:
            load_real(cluster, database, folder, name)
            connection.execute("CREATE EXTENSION stis")
            queries = random_queries(connection, data, QUERIES)
            truths = truths_of(connection, queries, data.table)
            side_by_side(connection, data, truths)
            if data.table == "pickups":
                on_shards(cluster, connection, truths)
                after_appending(connection, queries)


def speed(cluster: Cluster) -> None:
    """On synthetic points. The exact query runs with the server's usual parallel workers."""
    data = Data("fixes", ["seen_at", "speed", "geom"], ["fleet"], ["seen_at", "speed"], ["fleet"], ["speed"], "geom")
    for rows in 2_000_000, 20_000_000:
        with cluster.database() as database, cluster.connect(database) as connection:
            cluster.psql(
                database,
                f"""CREATE EXTENSION postgis; CREATE EXTENSION stis;
                CREATE UNLOGGED TABLE fixes AS
                SELECT (4 * random() ^ 2)::int AS fleet, to_timestamp(1e9 + n * 1e7 / {rows}) AS seen_at,
                       90 * random() * random() AS speed, ST_Point(random() ^ 2, random(), 4326) AS geom
                FROM generate_series(1, {rows}) n; VACUUM ANALYZE fixes""",
            )
            train(connection, data, "fixes")
            connection.execute("SET max_parallel_workers_per_gather = 2")
            texts = [query.sql("fixes") for query in random_queries(connection, data, 21)]
            estimates: list[tuple[str, list[str] | None]] = [("SELECT * FROM stis_approx(%s)", [it]) for it in texts]
            with cluster.connect(database) as new:
                new.execute("SELECT postgis_version()")
                first = median_ms(new, estimates[:1])
            own, plain = median_ms(connection, estimates * 5), median_ms(connection, [(it, None) for it in texts])
            print(f"  {own:.1f} ms ({first:.0f} on a new connection) against {plain:.0f} ms, {plain / own:.0f}x")
