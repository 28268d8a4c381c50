"""How well, and how soon, the worker follows the traffic by itself."""

import time
from collections.abc import Callable

from bench.judge import try_answer, weighted_total
from bench.quality import from_traffic
from bench.workload import TAXI, Statement, load_taxi, read_workload
from harness.clients import Clients, Mix
from harness.cluster import Cluster, Connection

QUIET_SECONDS = 40
HISTORY = """
    SELECT extract(epoch FROM at)::float8, action, table_name, definition, reason FROM stis_history
    WHERE action NOT IN ('create', 'verify') ORDER BY at"""
IS_BUSY = "SELECT worker = 'building' FROM stis_status"


def phase(workload: list[Statement], name: str) -> list[Statement]:
    return [statement for statement in workload if statement.phase in (name, "ingest")]


def mix(workload: list[Statement]) -> Mix:
    return {statement.text: statement.calls for statement in workload}


def start_worker(connection: Connection, database: str, budget: str = "100MB") -> None:
    connection.execute(f"ALTER DATABASE {database} SET stis.naptime = '1s'")
    connection.execute(f"ALTER DATABASE {database} SET stis.budget = '{budget}'")
    connection.execute("CREATE EXTENSION IF NOT EXISTS stis")


def follow(connection: Connection, quiet_seconds: float, report: Callable[[str], object]) -> float:
    """Until the worker has changed nothing for so long. Returns the seconds to its last change."""
    start = last_change = time.time()
    while time.time() - last_change < quiet_seconds or connection.execute(IS_BUSY).fetchall()[0][0]:
        time.sleep(1)
        for at, action, table, definition, reason in connection.execute(HISTORY).fetchall():
            if at > last_change:
                last_change = at
                verb = "build" if action == "start" else action
                report(f"    {at - start:4.0f} s  {verb} {table} {definition}: {reason}")
    return last_change - start


def taxi(cluster: Cluster) -> None:
    workload, names = read_workload(TAXI / "workload.sql"), ["dispatch", "analytics", "dispatch"]
    with cluster.database() as pristine:
        load_taxi(cluster, pristine)
        settled = []
        with cluster.database(pristine) as live, cluster.connect(live) as connection:
            start_worker(connection, live)
            with Clients(cluster, live, {}) as clients:
                for name in names:
                    print(f"  {name}", flush=True)
                    clients.mix = mix(phase(workload, name))
                    seconds = follow(connection, QUIET_SECONDS, print)
                    indexes = "SELECT pg_get_indexdef(index_name::regclass) || ';' FROM stis_indexes"
                    settled.append((name, seconds, "".join(ddl for (ddl,) in connection.execute(indexes))))
                rows = len(connection.execute(HISTORY).fetchall())
                time.sleep(50)
                print(f"  50 more cycles: {len(connection.execute(HISTORY).fetchall()) - rows} changes")
                for name in names[1:] * 8:
                    clients.mix = mix(phase(workload, name))
                    time.sleep(4)
                print(
                    f"  then alternating every 4 cycles: {len(connection.execute(HISTORY).fetchall()) - rows} changes"
                )
                print(f"  client errors: {len(clients.errors)}", flush=True)

        for name, seconds, indexes in settled:
            statements = phase(workload, name)
            advice = "\n".join(from_traffic(cluster, pristine, statements, "100MB", share=0.1).steps)
            trials = [try_answer(cluster, pristine, statements, answer, 10) for answer in (indexes, advice)]
            own, advised = (weighted_total(trial.ms, statements) for trial in trials)
            sizes = " and ".join(f"{sum(trial.sizes.values()) / 2**20:.0f}" for trial in trials)
            print(f"  {name}: settled in {seconds:.0f} s, at {own / advised:.2f} of the advice's time; {sizes} MB")


def reaction(cluster: Cluster) -> None:
    points = """
        CREATE EXTENSION postgis;
        CREATE TABLE points AS SELECT n, ST_Point(random(), random(), 4326) AS geom FROM generate_series(1, 3000000) n;
        VACUUM ANALYZE points"""
    query = "SELECT count(*) FROM points WHERE geom && ST_MakeEnvelope(0.5, 0.5, 0.51, 0.51, 4326)"
    for pause in 0.0, 2.0:
        with cluster.database() as database, cluster.connect(database) as connection:
            cluster.psql(database, points)
            start_worker(connection, database, budget="1GB")
            with Clients(cluster, database, {query: 1}, count=1, pause=pause):
                start = time.time()
                while not (rows := connection.execute(HISTORY).fetchall()):
                    time.sleep(0.2)
            print(f"  one client that pauses {pause:.0f} s: the build starts after {rows[0][0] - start:.0f} s")
