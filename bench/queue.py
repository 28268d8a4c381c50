"""The transfer queue: its speed beside a plain table, and its policy's waits beside other orders."""

import os
import re
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from harness.cluster import ROOT, Cluster

BACKLOGS = [100_000, 1_000_000]
BATCH = 100
ROUNDS = 7
STEPS = ["send", "next", "ack"]
# Of the item with the number `n`: 100 to 900 bytes in ten classes, 2% alarms and 8% requests.
PAYLOAD = "substr(repeat('x', 900)::bytea, 1, 100 + (n * 7919 % 800)::int)"
CLASS = "'class ' || n % 10"
URGENCY = "CASE WHEN n / 10 % 50 = 0 THEN 'alarm' WHEN n / 10 % 50 < 5 THEN 'requested' ELSE 'normal' END"
PRIORITY = "CASE WHEN n / 10 % 50 = 0 THEN 1 WHEN n / 10 % 50 < 5 THEN 2 ELSE 3 + n % 10 % 3 END"


@dataclass(frozen=True)
class Queue:
    """SQL for pgbench."""

    load: str
    singly: list[str]
    in_batches: list[str]


def payloads() -> str:
    return f"SELECT {PAYLOAD} FROM generate_series(:n::bigint, :n::bigint + {BATCH - 1}) n"


def with_stis(name: str, backlog: int) -> Queue:
    send = f"SELECT stis_send('{name}', {PAYLOAD}, {CLASS}, {URGENCY})"
    accesses = f"SELECT stis_access('{name}', 'class ' || n * n * n / 200000) FROM generate_series(1, 100) n"
    one = "FROM (SELECT :n::bigint AS n) item"
    return Queue(
        f"{send} FROM generate_series(1::bigint, {backlog}) n \\g /dev/null\n{accesses}",
        [
            f"{send} {one};",
            f"SELECT id, payload, class, level FROM stis_next('{name}') \\gset",
            "SELECT stis_ack(:id);",
        ],
        [
            f"SELECT stis_send_batch('{name}', ARRAY({payloads()}), {CLASS}, {URGENCY}) IS NULL {one};",
            f"SELECT array_agg(id) AS ids, sum(length(payload)) FROM stis_next('{name}', {BATCH}) \\gset",
            "SELECT stis_ack_batch(:ids);",
        ],
    )


def plain(name: str, backlog: int, is_partial: bool) -> Queue:
    """A partial index leaves leased rows out. A full one lets a lease be a heap-only update."""
    free = "leased_until IS NULL" if is_partial else "(leased_until IS NULL OR leased_until < now())"
    insert = f"INSERT INTO {name} (payload, class, priority)"
    first = f"SELECT id FROM {name} WHERE {free} ORDER BY priority, id FOR UPDATE SKIP LOCKED LIMIT"
    lease = f"UPDATE {name} SET leased_until = now() + '1 minute', tries = tries + 1 WHERE id"
    one = "(SELECT :n::bigint AS n) item"
    return Queue(
        f"""CREATE TABLE {name} (id bigserial PRIMARY KEY, sent_at timestamptz DEFAULT now(), leased_until timestamptz,
                priority int, tries int DEFAULT 0, class text, payload bytea) WITH (fillfactor = 90);
            CREATE INDEX ON {name} (priority, id) {f"WHERE {free}" if is_partial else ""};
            {insert} SELECT {PAYLOAD}, {CLASS}, {PRIORITY} FROM generate_series(1::bigint, {backlog}) n""",
        [
            f"{insert} SELECT {PAYLOAD}, {CLASS}, {PRIORITY} FROM {one} RETURNING id;",
            f"{lease} = ({first} 1) RETURNING id, payload, class, priority \\gset",
            f"DELETE FROM {name} WHERE id = :id;",
        ],
        [
            f"{insert} SELECT payload, {CLASS}, {PRIORITY} FROM {one}, ({payloads()}) batch (payload);",
            f"WITH taken AS ({lease} = ANY (ARRAY({first} {BATCH})) RETURNING id, payload, class, priority) "
            "SELECT array_agg(id) AS ids, sum(length(payload)) FROM taken \\gset",
            f"DELETE FROM {name} WHERE id = ANY (:ids);",
        ],
    )


@contextmanager
def on_one_core(cluster: Cluster) -> Iterator[None]:
    """New clients and their backends. Waking another core would take longer than what is timed, and vary more."""
    cores = os.sched_getaffinity(0)
    for process in 0, cluster.pid:
        os.sched_setaffinity(process, {min(cores)})
    yield
    for process in 0, cluster.pid:
        os.sched_setaffinity(process, cores)


def step_times(cluster: Cluster, database: str, steps: list[str], rounds: int, seed: int) -> list[float]:
    """Milliseconds for each step, while the backlog stays as it is."""
    script = "\n".join(["\\set n random(1, 1000000)", *steps]) + "\n"
    options = ["-n", "-r", "-M", "prepared", "-t", str(rounds), f"--random-seed={seed}", "-f", "-", database]
    with on_one_core(cluster):
        output = cluster.client("pgbench", *options, text=script)
    return [float(time) for time in re.findall(r"^ +([\d.]+) +0 +[A-Z]", output, re.MULTILINE)]


def speed(cluster: Cluster) -> None:
    queues = {}
    for backlog in BACKLOGS:
        queues["stis", backlog] = with_stis(f"uplink_{backlog}", backlog)
        queues["full index", backlog] = plain(f"full_{backlog}", backlog, is_partial=False)
        queues["partial index", backlog] = plain(f"partial_{backlog}", backlog, is_partial=True)
    with cluster.database() as database:
        # So that capture costs the plain tables nothing.
        cluster.psql(database, f"CREATE EXTENSION stis; ALTER DATABASE {database} SET stis.mode = off")
        for queue in queues.values():
            cluster.psql(database, queue.load)
        for items, rounds in (1, 4000), (BATCH, 100):
            cluster.psql(database, "VACUUM ANALYZE; CHECKPOINT")
            times = defaultdict(list)
            for seed in range(1, ROUNDS + 1):
                for key, queue in queues.items():
                    steps = queue.singly if items == 1 else queue.in_batches
                    times[key].append(step_times(cluster, database, steps, rounds, seed))
            print(f"  {items} at a time, items a second: {', '.join(STEPS)}, all three")
            for (name, backlog), runs in times.items():
                columns = zip(*([*run, sum(run)] for run in runs), strict=True)
                rates = "".join(f"{items * 1000 / statistics.median(column):10,.0f}" for column in columns)
                print(f"    {name:14}{backlog:10,} waiting{rates}", flush=True)


def simulate(seed: int) -> dict[str, dict[str, list[float]]]:
    """By traffic and order: the mean wait, the weighted one, and that of each level."""
    command = [str(ROOT / "target" / "release" / "stis-trainer"), "transfers", str(seed)]
    found: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for line in subprocess.check_output(command, text=True).splitlines():
        traffic, order, *figures = line.split("\t")
        found[traffic][order] = [float(figure) for figure in figures]
    return found


def margins(orders: dict[str, list[float]]) -> dict[str, float]:
    """The learned policy's waits over those of others."""
    learned, feedback = orders["learned policy"], orders["feedback queue"]
    best = min(figures[1] for name, figures in orders.items() if name.startswith("alarms, then"))
    return {
        "mean, over the feedback queue's": learned[0] / feedback[0],
        "worst level, over the feedback queue's": max(a / b for a, b in zip(learned[2:], feedback[2:], strict=True)),
        "weighted, over the best fixed rule's": learned[1] / best,
        "the same, where alarms need not be next": learned[1] / orders["weighted shortest job first"][1],
    }


def waits(seeds: range) -> None:
    runs = [simulate(seed) for seed in seeds]
    for traffic, orders in runs[0].items():
        print(f"  {traffic}: seconds of wait; mean, weighted, and by level")
        for order in orders:
            columns = zip(*(run[traffic][order] for run in runs), strict=True)
            print(f"    {order:38}", *(f"{statistics.mean(column):7.2f}" for column in columns))
        for name in margins(orders):
            ratios = [margins(run[traffic])[name] for run in runs]
            print(f"    {name:46}{statistics.median(ratios):6.2f}  ({min(ratios):.2f} to {max(ratios):.2f})")
