"""The learned policy, alone and with the search, over several seeds."""

import re
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from functools import cache
from random import Random

from bench.judge import score, try_answer
from bench.workload import TAXI, Statement, arguments, load_taxi, read_workload, send
from harness.cluster import Cluster, Connection

METHODS = ["search", "ddpg", "auto"]
BUDGET = "100MB"
SEEDS = 5


def advise(connection: Connection, method: str, given: list[Statement] | None) -> tuple[str, float, int]:
    """The advice, the share of time that it is predicted to save, and the planner calls that it took."""
    calls: list[str] = []

    def count(notice: object) -> None:
        calls.extend(re.findall(r"(\d+) planner calls", getattr(notice, "message_primary", "")))

    connection.add_notice_handler(count)
    connection.execute("SET client_min_messages = debug1")
    query = "SELECT ddl, coalesce(time_saved, 0) FROM stis_recommend(%s, %s, %s, %s)"
    steps = connection.execute(query, [BUDGET, *arguments(given), method]).fetchall()
    connection.execute("RESET client_min_messages")
    connection.remove_notice_handler(count)
    return "\n".join(step[0] for step in steps), sum(step[1] for step in steps), int(calls[0])


def compare(cluster: Cluster, database: str, workload: list[Statement]) -> None:
    figures: dict[str, list[float]] = defaultdict(list)
    tried = cache(lambda answer: try_answer(cluster, database, workload, answer, timeout_s=10))
    for seed in range(SEEDS):
        with cluster.database(database) as copy, cluster.connect(copy) as connection:
            connection.execute("CREATE EXTENSION IF NOT EXISTS stis")
            send(connection, workload, share=0.1)
            connection.execute("SELECT setseed(%s)", [seed / SEEDS])
            train = "SELECT seconds, cost_error, hit_f1 FROM stis_train(%s)"
            report = connection.execute(train, [BUDGET]).fetchall()[0]
            found = dict(zip(["training, s", "held-out cost error", "held-out hit F1"], report, strict=True))
            answers = {}
            for method in METHODS:
                start = time.perf_counter()
                answers[method], _, found[f"{method}: planner calls"] = advise(connection, method, None)
                found[f"{method}: seconds"] = time.perf_counter() - start
            dice = Random(seed)
            mix = [replace(s, calls=round(s.calls * 10 ** dice.uniform(0, 2))) for s in workload if dice.random() < 0.7]
            for method in METHODS:
                found[f"{method}: time left on a new mix, predicted"] = 1 - advise(connection, method, mix)[1]
        for method, answer in answers.items():
            row = score(workload, tried(""), tried(answer))
            found |= {f"{method}: {name}": row[name] for name in ("RAC", "RAL", "time", "MB", "unused", "slower")}
        print(f"  seed {seed}:", "  ".join(f"{name} {value:.3g}" for name, value in found.items()), flush=True)
        for name, value in found.items():
            figures[name].append(value)
    for name, values in sorted(figures.items()):
        print(f"  {name:48}{statistics.median(values):10.3g}  ({min(values):.3g} to {max(values):.3g})")


def taxi(cluster: Cluster) -> None:
    with cluster.database() as database:
        load_taxi(cluster, database)
        compare(cluster, database, read_workload(TAXI / "workload.sql"))
