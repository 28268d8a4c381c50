"""A server with stis and one without, under the same load at the same time, each with its clients on one core."""

import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from bisect import bisect
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from bench.workload import SERVER_SETTINGS
from harness.cluster import Cluster, Connection, child_processes, private_cluster

CLIENTS = 64
TRANSACTIONS_A_SECOND = 1000
# The default store holds 10,000.
DISTINCT_STATEMENTS = 2**14 - 1
SETTINGS = SERVER_SETTINGS | {"stis.naptime": "20s", "shared_buffers": "512MB", "max_connections": 100}
SWAP_SECONDS = 30
COLUMNS = [f"c{number}" for number in range(14)]
TABLES = f"""
    CREATE TABLE wide AS SELECT n AS id, {", ".join(f"n AS {name}" for name in COLUMNS)} FROM generate_series(1, 100) n;
    ALTER TABLE wide ADD PRIMARY KEY (id);
    CREATE TABLE events AS SELECT n * 7919 % 5003 AS a, n * 31 % 7001 AS b, n % 9001 AS c
    FROM generate_series(1, 30000) n;
    VACUUM ANALYZE"""
SCHEMA_CHANGES = [
    "ALTER TABLE events ADD extra int",
    "CREATE TABLE scratch AS SELECT 1 AS n",
    "ALTER TABLE pgbench_accounts ADD extra int",
    "ALTER TABLE wide ALTER c0 TYPE bigint",
    "ALTER TABLE events DROP extra",
    "DROP TABLE scratch",
    "ALTER TABLE pgbench_accounts DROP extra",
    "ALTER TABLE wide ALTER c0 TYPE int",
]
BUILDS = """
    SELECT extract(epoch FROM min(at))::float8, extract(epoch FROM max(at))::float8 FROM stis_history
    WHERE action IN ('start', 'create', 'abandon') GROUP BY index_name ORDER BY 1"""


@dataclass
class Side:
    cluster: Cluster
    folder: Path
    clients: "subprocess.Popen[str]"
    megabytes: list[float] = field(default_factory=list)

    def move_to(self, core: int) -> None:
        for process in self.clients.pid, self.cluster.pid, *child_processes(self.cluster.pid):
            subprocess.run(["taskset", "--pid", "--cpu-list", str(core), str(process)], capture_output=True)

    def note_memory(self, connection: Connection) -> None:
        """What the processes that last hold for themselves."""
        lasting = "SELECT pid FROM pg_stat_activity WHERE backend_type IN ('client backend', 'stis launcher')"
        statuses = [Path(f"/proc/{pid}/status").read_text() for (pid,) in connection.execute(lasting)]
        self.megabytes.append(sum(int(re.findall(r"RssAnon:\s+(\d+)", it)[0]) for it in statuses) / 1024)

    def latencies(self) -> list[tuple[float, float]]:
        """For each transaction, when it ended and the milliseconds since it was due."""
        (log,) = self.folder.glob("log.*")
        fields = map(str.split, log.read_text().splitlines())
        return [(int(it[4]) + int(it[5]) / 1e6, int(it[2]) / 1000) for it in fields]


def start_clients(cluster: Cluster, folder: Path, seconds: float) -> Side:
    load = ["-c", str(CLIENTS), "-R", str(TRANSACTIONS_A_SECOND), "-T", str(round(seconds)), "-M", "prepared"]
    mix = ["-b", "select-only@4", "-b", "simple-update@1", "--random-seed=1"]
    command = [str(cluster.programs / "pgbench"), "-n", *load, *mix, "-l", f"--log-prefix={folder}/log", "postgres"]
    return Side(
        cluster,
        folder,
        subprocess.Popen(command, env=cluster.environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT),
    )


def stir(side: Side, start: float, seconds: float) -> None:
    """Twenty new statements a second, one that wants an index every second, and a schema change every ten."""
    dice = random.Random(1)
    with side.cluster.connect() as connection:
        for tick in count(1):
            time.sleep(max(0, start + tick / 20 - time.time()))
            if tick / 20 > seconds - 1:
                return
            chosen = [name for bit, name in enumerate(COLUMNS) if (tick % DISTINCT_STATEMENTS + 1) >> bit & 1]
            connection.execute(f"SELECT {', '.join(chosen)} FROM wide WHERE id = 1")
            if tick % 20 == 0:
                column = "abc"[min(2, int(4 * tick / 20 / seconds))]
                connection.execute(f"SELECT count(*) FROM events WHERE {column} = %s", [dice.randrange(5000)])
            if tick % 200 == 0:
                connection.execute(SCHEMA_CHANGES[(tick // 200 - 1) % len(SCHEMA_CHANGES)])
            if tick % 600 == 0:
                side.note_memory(connection)


def percentile_99(latencies: list[float]) -> float:
    return statistics.quantiles(latencies, n=100)[-1]


def run(minutes: float) -> None:
    seconds, cores = minutes * 60, sorted(os.sched_getaffinity(0))[:2]
    with ExitStack() as stack:
        clusters = [
            stack.enter_context(private_cluster(SETTINGS | {"shared_preload_libraries": it})) for it in ("stis", "")
        ]
        for cluster in clusters:
            cluster.client("pgbench", "-i", "-q", "-s", "5", "postgres")
            cluster.psql("postgres", TABLES)
        clusters[0].psql("postgres", "CREATE EXTENSION stis; SELECT stis_reset()")
        start = time.time()
        sides = [
            start_clients(it, Path(stack.enter_context(tempfile.TemporaryDirectory())), seconds) for it in clusters
        ]
        for side in sides:
            stack.callback(side.clients.kill)
        with ThreadPoolExecutor() as pool:
            stirring = [pool.submit(stir, side, start, seconds) for side in sides]
            # The cores are not equally quiet.
            for turn in range(round(seconds / SWAP_SECONDS)):
                for place, side in enumerate(sides):
                    side.move_to(cores[(place + turn) % 2])
                time.sleep(max(0, start + (turn + 1) * SWAP_SECONDS - time.time()))
            for thread in stirring:
                thread.result()
        summarise(sides, start)


def summarise(sides: list[Side], start: float) -> None:
    outputs = [side.clients.communicate()[0] for side in sides]
    with sides[0].cluster.connect() as connection:
        edges = [edge for build in connection.execute(BUILDS) for edge in build]
        state = "SELECT statements_evicted, model_trained_at IS NOT NULL FROM stis_status"
        print(
            "  {} builds; {:,} statements evicted; trained: {}".format(
                len(edges) // 2, *connection.execute(state).fetchall()[0]
            )
        )
    by_minute = []
    for name, side, output in zip(["with stis", "without"], sides, outputs, strict=True):
        outside = [it for it in side.latencies() if bisect(edges, it[0]) % 2 == 0]
        times = [latency for _, latency in outside]
        minutes = range(round((outside[-1][0] - start) / 60))
        by_minute.append([percentile_99([it[1] for it in outside if (it[0] - start) // 60 == n]) for n in minutes])
        faults = len(re.findall(r"ERROR|FATAL|PANIC|terminated by", side.cluster.read_log() + output))
        quarters = ", ".join(f"{side.megabytes[(len(side.megabytes) - 1) * n // 4]:.0f}" for n in range(1, 5))
        print(f"  {name}: {len(times):,} transactions, {faults} errors, exit code {side.clients.returncode}")
        print(f"    median {statistics.median(times):.3f} ms, 99th percentile {percentile_99(times):.3f} ms")
        print(f"    private memory after each quarter: {quarters} MB")
    print(
        "  99th percentile by minute, with over without:", *(f"{a / b:.2f}" for a, b in zip(*by_minute, strict=False))
    )
