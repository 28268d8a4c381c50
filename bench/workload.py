"""Workloads, and asking stis about them."""

import gzip
import re
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psycopg

from harness.clients import Mix
from harness.cluster import ROOT, Cluster, Connection

TAXI = ROOT / "bench" / "taxi"
REAL = ROOT / "bench" / "real"
HEADED_STATEMENT = re.compile(r"^-- (\w+) (\w+) (\d+)\n(.+?;)$", re.MULTILINE | re.DOTALL)
SERVER_SETTINGS = {
    "stis.naptime": "1d",
    "shared_buffers": "2GB",
    "work_mem": "32MB",
    "maintenance_work_mem": "512MB",
    "effective_cache_size": "8GB",
    "random_page_cost": 1.1,
    "jit": "off",
    "max_parallel_workers_per_gather": 0,
    "max_wal_size": "8GB",
}
STOCK_SETTINGS = {"stis.naptime": "1d", "max_wal_size": "8GB"}


@dataclass(frozen=True)
class Statement:
    name: str
    phase: str
    calls: int
    text: str

    @property
    def writes(self) -> bool:
        return self.phase == "ingest"


@dataclass(frozen=True)
class Advice:
    steps: list[str]
    sizes: dict[str, int]
    seconds: float
    passes: float


def read_workload(path: Path) -> list[Statement]:
    """A file of statements headed "-- NAME PHASE CALLS", or a folder of files with one statement each."""
    if path.is_dir():
        return [Statement(file.stem, "analytics", 1, file.read_text()) for file in sorted(path.glob("*.sql"))]
    return [Statement(n, p, int(c), t) for n, p, c, t in HEADED_STATEMENT.findall(path.read_text())]


def with_more_writes(workload: list[Statement], factor: int) -> list[Statement]:
    return [replace(s, calls=s.calls * factor) if s.writes else s for s in workload]


def load_taxi(cluster: Cluster, database: str, orders: int = 200_000) -> None:
    cluster.psql(database, (TAXI / "load.sql").read_text(), "-v", f"orders={orders}")


def send(connection: Connection, workload: list[Statement], share: float) -> None:
    """Run that share of each statement's calls, and at least one. Writes are rolled back, and slow calls cut short."""
    for statement in workload:
        with suppress(psycopg.errors.QueryCanceled), connection.transaction(force_rollback=True):
            connection.execute("SET statement_timeout = '10s'")
            for _ in range(max(1, round(statement.calls * share))):
                connection.execute(statement.text)
    connection.execute("VACUUM")


def seconds_per_pass(connection: Connection, workload: list[Statement]) -> float:
    """A pass is the time to EXPLAIN the whole workload once."""
    times = []
    for _ in range(7):
        start = time.perf_counter()
        for statement in workload:
            connection.execute(f"EXPLAIN {statement.text}")
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def arguments(given: list[Statement] | None) -> list[list[str] | list[float] | None]:
    """`queries` and `calls`; without statements, those for the captured traffic."""
    return [[s.text for s in given], [float(s.calls) for s in given]] if given else [None, None]


def advise(connection: Connection, workload: list[Statement], budget: str | None, captured: bool) -> Advice:
    given = arguments(None if captured else workload)
    start = time.perf_counter()
    query = "SELECT action, ddl, size_bytes FROM stis_recommend(%s, %s, %s)"
    rows = connection.execute(query, [budget, *given]).fetchall()
    seconds = time.perf_counter() - start
    sizes = {ddl.split(" ON ")[0].split()[-1]: size for action, ddl, size in rows if action == "create"}
    return Advice([row[1] for row in rows], sizes, seconds, seconds / seconds_per_pass(connection, workload))


def load_tpc(cluster: Cluster, database: str, benchmark: str, folder: Path) -> None:
    schema = (folder / "schema.sql").read_text()
    cluster.psql(database, schema)
    with tempfile.TemporaryDirectory() as rows:
        for table in (line.split()[2] for line in schema.splitlines()):
            subprocess.run(["tpcgen-cli", benchmark, "csv", "-q", "-s", "1", "-T", table, "-o", rows], check=True)
            cluster.psql(database, f"\\copy {table} FROM '{rows}/{table}.csv' CSV HEADER")
    cluster.psql(database, "VACUUM ANALYZE")


def load_real(cluster: Cluster, database: str, folder: Path, name: str) -> None:
    with gzip.open(folder / f"{name}.csv.gz", "rt") as rows:
        cluster.client("psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-f", REAL / f"{name}.sql", database, text=rows.read())


def phase(workload: list[Statement], name: str) -> list[Statement]:
    return [statement for statement in workload if statement.phase in (name, "ingest")]


def mix(workload: list[Statement]) -> Mix:
    return {statement.text: statement.calls for statement in workload}


def tpcds_peers(folder: Path) -> list[Path]:
    answers = [folder / "answers" / f"{name}.sql" for name in ["extend-wide-1000", "index-advisor"]]
    return [path for path in answers if path.exists()]
