"""How good the advice is, beside the peers' answers."""

import itertools
import random
import statistics
from pathlib import Path

from bench.generated import FAMILIES, generate
from bench.judge import Trial, judge
from bench.workload import (
    REAL,
    TAXI,
    Advice,
    Statement,
    advise,
    load_real,
    load_taxi,
    load_tpc,
    read_workload,
    send,
    tpcds_peers,
    with_more_writes,
)
from harness.cluster import Cluster


def from_traffic(
    cluster: Cluster, database: str, workload: list[Statement], budget: str | None, share: float
) -> Advice:
    with cluster.database(database) as copy, cluster.connect(copy) as connection:
        connection.execute("CREATE EXTENSION IF NOT EXISTS stis")
        send(connection, workload, share)
        return advise(connection, workload, budget, captured=True)


def from_queries(cluster: Cluster, database: str, workload: list[Statement], budget: str | None) -> Advice:
    with cluster.connect(database) as connection:
        connection.execute("CREATE EXTENSION IF NOT EXISTS stis")
        return advise(connection, workload, budget, captured=False)


def compare(
    cluster: Cluster,
    database: str,
    workload: list[Statement],
    own: dict[str, Advice],
    peers: list[Path],
    timeout_s: int,
) -> dict[str, Trial]:
    answers = {name: "\n".join(advice.steps) for name, advice in own.items()}
    trials = judge(cluster, database, workload, answers | {path.stem: path.read_text() for path in peers}, timeout_s)
    for name, advice in own.items():
        errors = [advice.sizes[index] / size - 1 for index, size in trials[name].sizes.items() if size > 2**20]
        sizes = (
            f"sizes over 1 MB estimated {min(errors):+.0%} to {max(errors):+.0%}" if errors else "no index over 1 MB"
        )
        print(f"  {name}: {advice.seconds:.2f} s, {advice.passes:.0f} passes; {sizes}")
    return trials


def taxi(cluster: Cluster) -> None:
    workload = read_workload(TAXI / "workload.sql")
    with cluster.database() as database:
        load_taxi(cluster, database)
        normal = from_traffic(cluster, database, workload, "100MB", share=0.1)
        own = {"stis, captured": normal, "stis, queries": from_queries(cluster, database, workload, "100MB")}
        compare(cluster, database, workload, own, sorted((TAXI / "answers").glob("*.sql")), timeout_s=10)

        print("taxi, with 100 times the writes")
        heavy = with_more_writes(workload, 100)
        own = {"stis, this mix": from_traffic(cluster, database, heavy, "100MB", share=0.1), "stis, normal mix": normal}
        compare(cluster, database, heavy, own, [], timeout_s=10)


def tpcds(cluster: Cluster, folder: Path) -> None:
    """`folder` holds the TPC's schema.sql and queries/, and the peers' answers/."""
    workload = read_workload(folder / "queries")
    with cluster.database() as database:
        load_tpc(cluster, database, "tpcds", folder)
        own = {f"stis, {budget}": from_queries(cluster, database, workload, budget) for budget in ["360MB", "1000MB"]}
        compare(cluster, database, workload, own, tpcds_peers(folder), timeout_s=30)


def tpch(cluster: Cluster, folder: Path) -> None:
    """`folder` is laid out as for TPC-DS."""
    workload = read_workload(folder / "queries")
    with cluster.database() as database:
        load_tpc(cluster, database, "tpch", folder)
        own = {f"stis, {size}MB": from_queries(cluster, database, workload, f"{size}MB") for size in [195, 337, 1000]}
        own["stis, captured"] = from_traffic(cluster, database, workload, "337MB", share=1)
        compare(cluster, database, workload, own, sorted((folder / "answers").glob("*.sql")), timeout_s=10)


def other_values(cluster: Cluster, seeds: range) -> None:
    """Judges advice on other values of its statements, beside the advice for those values.

    The time model was trained on lower seeds.
    """
    for seed, family in itertools.product(seeds, FAMILIES):
        schema, dice = generate(family, 100 + seed, scale=0.3), random.Random(seed)
        seen, judged = (
            [
                Statement(f"q{number}", "analytics", 1, template(dice))
                for number, template in enumerate(schema.templates)
            ]
            for _ in range(2)
        )
        print(f"{family}, seed {seed}")
        with cluster.database() as database:
            cluster.psql(database, schema.setup)
            workloads = {"from other values": seen, "from these values": judged}
            own = {name: from_queries(cluster, database, workload, None) for name, workload in workloads.items()}
            compare(cluster, database, judged, own, [], timeout_s=2)


def real(cluster: Cluster, folder: Path) -> None:
    """`folder` holds the two public data sets that bench/real/ loads."""
    for name in "sf_cab_points", "nyc_uber_pickups":
        print(name)
        workload = read_workload(REAL / f"{name}.workload.sql")
        with cluster.database() as database:
            load_real(cluster, database, folder, name)
            own = {"stis, captured": from_traffic(cluster, database, workload, None, share=0.1)}
            trials = compare(cluster, database, workload, own, [], timeout_s=10)
        before, after = (statistics.mean(trial.ms.values()) for trial in trials.values())
        print(f"  mean latency {before:.1f} ms to {after:.2f} ms, {before / after:.0f}x")
        print("\n".join(f"    {step}" for step in own["stis, captured"].steps))
