"""make demo: from an unindexed taxi database to advice and the times that it buys, then the worker on its own."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import Event, Thread

from bench.drift import follow, start_worker
from bench.judge import median_ms, weighted_total
from bench.workload import SERVER_SETTINGS, TAXI, Statement, load_taxi, mix, phase, read_workload, send
from harness.clients import Clients
from harness.cluster import Cluster, Connection, private_cluster

ADVICE = "SELECT ddl, pg_size_pretty(size_bytes), time_saved, reason FROM stis_recommend(budget => '100MB')"
INDEXES = """
    SELECT index_name::regclass::text, size_bytes / 2 ^ 20, coalesce(round(predicted_speedup) || 'x', ''),
           coalesce(round(measured_speedup) || 'x', '') FROM stis_indexes"""


@contextmanager
def progress(step: str) -> Iterator[None]:
    done, start = Event(), time.perf_counter()

    def tick() -> None:
        while not done.wait(1):
            print(".", end="", flush=True)

    print(step, end=" ", flush=True)
    Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        print(f" {time.perf_counter() - start:.1f} s")


def show_advice(connection: Connection, workload: list[Statement]) -> None:
    with progress(f"Timing {len(workload)} statements with primary keys only"):
        before = {statement.name: median_ms(connection, statement) for statement in workload}
    connection.execute("CREATE EXTENSION stis; SELECT stis_reset()")
    with progress("Sending dispatch, analytics and ingest traffic"):
        send(connection, workload, share=0.1)
    with progress("SELECT * FROM stis_recommend(budget => '100MB')"):
        steps = connection.execute(ADVICE).fetchall()
    for ddl, size, saved, reason in steps:
        figures = f"{size}, saves {saved:.1%} of the workload's time. " if saved is not None else ""
        print(f"\n  {ddl}\n      {figures}{reason}")
    with progress("\nRunning the advice"):
        for ddl, *_ in steps:
            connection.execute(ddl)
    with progress("Timing the statements again"):
        after = {statement.name: median_ms(connection, statement) for statement in workload}

    print(f"\n{'':24}{'before, ms':>12}{'after, ms':>12}{'speed-up':>10}")
    rows = [(name, before[name], after[name]) for name in before]
    rows.append(("whole workload", weighted_total(before, workload), weighted_total(after, workload)))
    for name, old, new in rows:
        print(f"{name:24}{old:12.2f}{new:12.2f}{old / new:9.1f}x")


def show_worker(cluster: Cluster, connection: Connection, workload: list[Statement]) -> None:
    print("\nDropping those indexes, and leaving it to the worker, with a budget of 100 MB and a naptime of 1 s.")
    for (index,) in connection.execute("SELECT indexname FROM pg_indexes WHERE indexname LIKE 'stis\\_%'").fetchall():
        connection.execute(f"DROP INDEX {index}")
    connection.execute("SELECT stis_reset()")
    start_worker(connection, "postgres")
    with Clients(cluster, "postgres", {}) as clients:
        for name in "dispatch", "analytics":
            print(f"\nTwo clients send {name} and ingest traffic:", flush=True)
            statements = phase(workload, name)
            clients.mix = mix(statements)
            follow(connection, report=partial(print, flush=True))
    print(f"\n{'stis_indexes':48}{'MB':>6}{'speed-up: predicted':>21}{'measured':>10}")
    for index, megabytes, predicted, measured in connection.execute(INDEXES):
        print(f"{index:48}{megabytes:6.1f}{predicted:>21}{measured:>10}")


def main() -> None:
    workload = read_workload(TAXI / "workload.sql")
    with private_cluster(SERVER_SETTINGS | {"shared_buffers": "512MB"}) as cluster, cluster.connect() as connection:
        print(f"Started a private cluster on 127.0.0.1:{cluster.port}; it is removed at the end.")
        with progress("Loading a month of taxi orders and 2 million GPS points"):
            load_taxi(cluster, "postgres")
        show_advice(connection, workload)
        show_worker(cluster, connection, workload)


if __name__ == "__main__":
    main()
