"""make bench: the source of the figures in docs/benchmarks.md."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import approx, drift, functions, learning, quality, queue, soak
from bench.overhead import overhead
from bench.scale import scale
from bench.workload import SERVER_SETTINGS, STOCK_SETTINGS
from harness.cluster import Cluster, private_cluster


def main() -> None:
    parts: dict[str, Callable[[Cluster], None]] = {
        "taxi": quality.taxi,
        "values": lambda cluster: quality.other_values(cluster, range(*arguments.seeds)),
        "overhead": overhead,
        "scale": scale,
        "drift": drift.taxi,
        "reaction": drift.reaction,
        "worker": drift.size,
        "approx": approx.speed,
        "queue": queue.speed,
        "functions": functions.table,
        "soak": lambda _: soak.run(arguments.minutes),
        "transfers": lambda _: queue.waits(range(*arguments.seeds)),
        "learning": lambda cluster: learning.taxi(cluster, range(*arguments.seeds), arguments.measure),
    }
    parser = argparse.ArgumentParser(prog="make bench BENCH=", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all of them if nothing is given")
    parser.add_argument("--tpcds", type=Path, metavar="FOLDER", help="with schema.sql, queries/ and answers/")
    parser.add_argument("--tpch", type=Path, metavar="FOLDER", help="laid out in the same way")
    parser.add_argument("--stock", action="store_true", help="keep PostgreSQL's settings, with parallel query and JIT")
    parser.add_argument("--real", type=Path, metavar="FOLDER", help="with the two public data sets, as .csv.gz")
    parser.add_argument("--intervals", type=Path, metavar="FOLDER", help="stis_approx() on the three public data sets")
    parser.add_argument("--tpcds-learning", type=Path, metavar="FOLDER", help="the part learning, on TPC-DS")
    parser.add_argument("--measure", action="store_true", help="learn from measured latency")
    parser.add_argument(
        "--seeds", type=int, nargs=2, default=[0, 5], metavar=("FIRST", "END"), help="where any are used"
    )
    parser.add_argument("--minutes", type=float, default=20, help="of the soak")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")

    chosen = {name: parts[name] for name in arguments.parts}
    if arguments.tpcds:
        chosen["TPC-DS"] = partial(quality.tpcds, folder=arguments.tpcds)
    if arguments.tpch:
        chosen["TPC-H"] = partial(quality.tpch, folder=arguments.tpch)
    if folder := arguments.tpcds_learning:
        chosen["learning, TPC-DS"] = lambda cluster: learning.tpcds(
            cluster, folder, range(*arguments.seeds), arguments.measure
        )
    if arguments.intervals:
        chosen["intervals"] = partial(approx.quality, folder=arguments.intervals)
    if arguments.real:
        chosen["real rows"] = partial(quality.real, folder=arguments.real)
    with private_cluster(STOCK_SETTINGS if arguments.stock else SERVER_SETTINGS) as cluster:
        for name, run in (chosen or parts).items():
            print(name, flush=True)
            run(cluster)


main()
