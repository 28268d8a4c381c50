"""What capture adds to the cheapest statement, beside pg_stat_statements."""

import re
import shutil
import statistics

from bench.workload import SERVER_SETTINGS
from harness.cluster import Cluster

LIBRARIES = ["", "pg_stat_statements", "stis"]
LOOK_UPS = 2000


def instructions(cluster: Cluster, library: str, count: int) -> int:
    settings = ["-c", f"shared_preload_libraries={library}", "-c", "shared_buffers=128MB"]
    server = [str(cluster.programs / "postgres"), "--single", "-D", str(cluster.data), *settings, "postgres"]
    script = "".join(f"SELECT abalance FROM pgbench_accounts WHERE aid = {n * 37 + 1}\n" for n in range(count))
    output = cluster.as_server(["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null", *server], script)
    return int(re.findall(r"Collected : (\d+)", output)[0])


def transactions_per_second(cluster: Cluster, library: str, protocol: str) -> float:
    cluster.restart(SERVER_SETTINGS | {"shared_preload_libraries": library})
    output = cluster.client("pgbench", "-S", "-n", "-M", protocol, "-c", "2", "-T", "5", "postgres")
    return float(re.findall(r"tps = ([\d.]+)", output)[0])


def overhead(cluster: Cluster) -> None:
    cluster.client("pgbench", "-i", "-q", "-s", "2", "postgres")
    cluster.stop()
    if shutil.which("valgrind"):
        # A first run settles the saved statistics; the difference of the next two leaves out starting and stopping.
        counts = [[instructions(cluster, library, n * LOOK_UPS) for n in (1, 1, 2)] for library in LIBRARIES]
        bare, *others = [(long - short) / LOOK_UPS for _, short, long in counts]
        added = ", ".join(f"{name} adds {count - bare:,.0f}" for name, count in zip(LIBRARIES[1:], others, strict=True))
        print(f"  instructions for a primary-key look-up: {bare:,.0f}; {added}")
    else:
        print("  install valgrind to count instructions")
    for protocol in "simple", "prepared":
        rounds = [[transactions_per_second(cluster, library, protocol) for library in LIBRARIES] for _ in range(5)]
        for place, name in enumerate(LIBRARIES[1:], start=1):
            ratios = [figures[place] / figures[0] for figures in rounds]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(
                f"  pgbench -S, {protocol}, with {name}: {statistics.median(ratios):.2f} of bare throughput ({spread})"
            )
    cluster.restart(SERVER_SETTINGS)
