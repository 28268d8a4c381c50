"""make weights: times plans on generated databases, as the time model's training data."""

import argparse
import random
import time
from pathlib import Path

from bench.generated import FAMILIES, generate
from bench.workload import SERVER_SETTINGS
from harness.cluster import Cluster, private_cluster

# Only the library that make bench builds has this function.
TIME_PLANS = """CREATE FUNCTION stis_time_plans(query text, indexes regclass[], count int, limit_ms int)
    RETURNS TABLE (message bytea) LANGUAGE c AS 'stis'"""
INDEXES = "SELECT indexrelid::regclass::text FROM pg_index WHERE indrelid >= 16384 AND NOT indisunique"
PLANS_PER_STATEMENT = 5
LIMIT_MS = 1500
# Each seed has its shared buffers, and its scale of the tables.
SERVERS = [(buffers, scale) for scale in (0.6, 0.6, 1.0) for buffers in ("2GB", "128MB")]
# Each template runs under both: a server that was tuned for memory, and PostgreSQL's stock settings.
SESSIONS = [
    {"work_mem": "32MB", "random_page_cost": "1.1", "jit": "off", "max_parallel_workers_per_gather": "0"},
    {"work_mem": "4MB", "random_page_cost": "4", "jit": "on", "max_parallel_workers_per_gather": "2"},
]


def time_database(cluster: Cluster, family: str, seed: int, scale: float) -> bytes:
    schema, draws = generate(family, seed, scale), random.Random(seed)
    with cluster.database() as database:
        cluster.psql(database, schema.setup)
        with cluster.connect(database) as connection:
            for statement in [*schema.indexes, "ANALYZE", TIME_PLANS]:
                connection.execute(statement)
            indexes = [name for (name,) in connection.execute(INDEXES)]
            messages = []
            for session in SESSIONS:
                for name, value in session.items():
                    connection.execute("SELECT set_config(%s, %s, false)", [name, value])
                for template in schema.templates:
                    arguments = [template(draws), indexes, PLANS_PER_STATEMENT, LIMIT_MS]
                    rows = connection.execute("SELECT * FROM stis_time_plans(%s, %s::regclass[], %s, %s)", arguments)
                    messages += [message for (message,) in rows]
            return b"".join(messages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets a file for each database; those that are there are kept")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for seed, (buffers, scale) in enumerate(SERVERS):
        with private_cluster(SERVER_SETTINGS | {"shared_buffers": buffers}) as cluster:
            for family in FAMILIES:
                path, start = arguments.folder / f"{family}-{seed}", time.monotonic()
                if not path.exists():
                    path.write_bytes(time_database(cluster, family, seed, scale))
                    print(f"{path.name}: {time.monotonic() - start:.0f} s", flush=True)


main()
