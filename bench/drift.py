"""How well, and how soon, the worker follows the traffic by itself."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product

from bench.judge import median_ms, weighted_total
from bench.quality import from_traffic
from bench.scale import many_partitions, many_tables, measure
from bench.workload import TAXI, Statement, load_taxi, mix, phase, read_workload
from harness.clients import Clients
from harness.cluster import Cluster, Connection

QUIET_SECONDS = 40
FIRST_CHANGE_SECONDS = 120
VIEWS = ["stis_status", "stis_indexes", "stis_history"]
HISTORY = """
    SELECT extract(epoch FROM at)::float8, action, table_name, definition, reason FROM stis_history
    WHERE action NOT IN ('create', 'verify') ORDER BY at"""
MEGABYTES = "SELECT sum(pg_relation_size(oid)) / 2 ^ 20 FROM pg_class WHERE starts_with(relname, 'stis_')"
IS_BUSY = "SELECT worker = 'building' FROM stis_status"


def start_worker(connection: Connection, database: str, budget: str = "100MB") -> None:
    connection.execute(f"ALTER DATABASE {database} SET stis.naptime = '1s'")
    connection.execute(f"ALTER DATABASE {database} SET stis.budget = '{budget}'")
    connection.execute("CREATE EXTENSION IF NOT EXISTS stis")


def follow(connection: Connection, report: Callable[[str], object]) -> float:
    """Until the worker has changed nothing for a while. Returns the seconds to its last change."""
    start = last_change = time.time()
    patience: float = FIRST_CHANGE_SECONDS
    while time.time() - last_change < patience or connection.execute(IS_BUSY).fetchall()[0][0]:
        time.sleep(1)
        for at, action, table, definition, reason in connection.execute(HISTORY).fetchall():
            if at > last_change:
                last_change, patience = at, QUIET_SECONDS
                verb = "build" if action == "start" else action
                report(f"    {at - start:4.0f} s  {verb} {table} {definition}: {reason}")
    return last_change - start


def side_by_side(
    cluster: Cluster, database: str, statements: list[Statement], answers: list[str]
) -> tuple[list[dict[str, float]], str]:
    """Each statement's best of five times under each answer, by turns, since the machine's speed drifts by more than
    the difference. Also returns the sizes."""
    with ExitStack() as stack:
        copies = [stack.enter_context(cluster.database(database)) for _ in answers]
        for copy, answer in zip(copies, answers, strict=True):
            cluster.psql(copy, f"{answer}\nANALYZE; CHECKPOINT")
        sides = [stack.enter_context(cluster.connect(copy)) for copy in copies]
        best: list[dict[str, float]] = [{} for _ in sides]
        for statement, _, place in product(sorted(statements, key=lambda s: s.writes), range(5), range(len(sides))):
            ms = median_ms(sides[place], statement)
            best[place][statement.name] = min(ms, best[place].get(statement.name, ms))
        return best, " and ".join(f"{side.execute(MEGABYTES).fetchall()[0][0]:.0f}" for side in sides)


def taxi(cluster: Cluster) -> None:
    workload, names = read_workload(TAXI / "workload.sql"), ["dispatch", "analytics", "dispatch"]
    with cluster.database() as live, ExitStack() as copies:
        load_taxi(cluster, live)
        settled: list[tuple[str, float, str]] = []
        for name in names:
            print(f"  {name}", flush=True)
            with cluster.connect(live) as connection, Clients(cluster, live, mix(phase(workload, name))):
                if not settled:
                    start_worker(connection, live)
                seconds = follow(connection, print)
            # Ingest has grown the tables, and the advice must face the same ones.
            settled.append((name, seconds, copies.enter_context(cluster.database(live))))

        with cluster.connect(live) as connection, Clients(cluster, live, mix(phase(workload, names[-1]))) as clients:
            rows = len(connection.execute(HISTORY).fetchall())
            time.sleep(50)
            changes = connection.execute(HISTORY).fetchall()[rows:]
            print(f"  50 more cycles: {len(changes)} changes", *changes, sep="\n    ", flush=True)
            rows += len(changes)
            for name in names[1:] * 8:
                clients.mix = mix(phase(workload, name))
                time.sleep(4)
            changes = connection.execute(HISTORY).fetchall()[rows:]
            print(f"  then alternating every 4 cycles: {len(changes)} changes", *changes, sep="\n    ", flush=True)

        for name, seconds, copy in settled:
            own = "SELECT {} || ';' FROM stis_indexes"
            indexes = cluster.psql(copy, own.format("pg_get_indexdef(index_name::regclass)"))
            cluster.psql(
                copy,
                cluster.psql(copy, own.format("'DROP INDEX ' || index_name")) + "DROP EXTENSION stis; VACUUM ANALYZE",
            )
            statements = phase(workload, name)
            advice = "\n".join(from_traffic(cluster, copy, statements, "100MB", share=0.1).steps)
            best, sizes = side_by_side(cluster, copy, statements, [indexes, advice])
            reached, advised = (weighted_total(ms, statements) for ms in best)
            worst = max(statements, key=lambda s: s.calls * (best[0][s.name] - best[1][s.name])).name

            print(f"  {name}: settled in {seconds:.0f} s, at {reached / advised:.2f} of the advice's time; {sizes} MB")
            print(f"    most behind on {worst}: {best[0][worst]:.3g} ms against {best[1][worst]:.3g}", flush=True)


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


def size(cluster: Cluster) -> None:
    """From stis_apply() to its last build, and then the views."""
    is_done = "SELECT worker = 'idle' AND last_review IS NOT NULL FROM stis_status"
    for setup, factor in product([many_tables, many_partitions], [1, 10]):
        with cluster.database() as database, cluster.connect(database) as connection:
            connection.execute("CREATE EXTENSION stis")
            setup(cluster, database, factor)
            start = time.perf_counter()
            connection.execute("SELECT stis_apply()")
            while not connection.execute(is_done).fetchall()[0][0]:
                time.sleep(1)
            seconds = time.perf_counter() - start
            count = connection.execute("SELECT count(*) FROM stis_indexes").fetchall()[0][0]
            views = [f"{it} {measure(cluster, database, f'TABLE {it}')[0] * 1000:.0f} ms" for it in VIEWS]
            print(f"  {setup.__name__} x{factor}: {count} indexes in {seconds:.0f} s;", ", ".join(views), flush=True)
