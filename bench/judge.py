"""Scores index sets by really building them and really running the workload. It asks stis nothing."""

import json
import re
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass

import psycopg

from bench.workload import Statement
from harness.cluster import Cluster, Connection

MEASURING_MS = 150  # A fast statement is repeated until this much time is spent on it.
MOST_RUNS = 200
INDEXES = """
    SELECT indexrelid::regclass::text, pg_relation_size(indexrelid)
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE c.relkind = 'i'"""
TABLES_WITH_EXPRESSION_INDEXES = "SELECT DISTINCT indrelid::regclass::text FROM pg_index WHERE indexprs IS NOT NULL"


@dataclass(frozen=True)
class Trial:
    sizes: dict[str, int]
    unused: list[str]
    cost: dict[str, float]
    ms: dict[str, float]
    timed_out: set[str]


def median_ms(connection: Connection, statement: Statement, timeout_s: int = 10) -> float:
    """Planning plus execution. A statement that runs out of time counts as the time limit."""
    connection.execute(f"SET statement_timeout = '{timeout_s}s'")
    runs: list[float] = []
    try:
        while len(runs) < MOST_RUNS and sum(runs[1:]) < MEASURING_MS and sum(runs) < 2000:
            with connection.transaction(force_rollback=True):
                start = time.perf_counter()
                connection.execute(statement.text)
                runs.append((time.perf_counter() - start) * 1000)
    except psycopg.errors.QueryCanceled:
        return timeout_s * 1000
    finally:
        connection.execute("RESET statement_timeout")
    return statistics.median(runs[1:] or runs)


def try_answer(cluster: Cluster, database: str, workload: list[Statement], answer: str, timeout_s: int | None) -> Trial:
    """Without a time limit, no statement is run."""
    with cluster.database(database) as copy, cluster.connect(copy) as connection:
        before = {name for name, _ in connection.execute(INDEXES)}
        cluster.psql(copy, answer)
        for (table,) in connection.execute(TABLES_WITH_EXPRESSION_INDEXES).fetchall():
            connection.execute(f"ANALYZE {table}")
        sizes = {name: size for name, size in connection.execute(INDEXES) if name not in before}
        explained = {s.name: connection.execute(f"EXPLAIN (FORMAT JSON) {s.text}").fetchall() for s in workload}
        plans = {name: rows[0][0][0]["Plan"] for name, rows in explained.items()}
        used = set(re.findall(r'"Index Name": "([^"]+)"', json.dumps(plans)))
        timed = sorted(workload, key=lambda s: s.writes)
        ms = {s.name: median_ms(connection, s, timeout_s) for s in timed} if timeout_s else {}
        return Trial(
            sizes=sizes,
            unused=[name for name in sizes if name not in used],
            cost={name: plan["Total Cost"] for name, plan in plans.items()},
            ms=ms,
            timed_out={name for name in ms if ms[name] == (timeout_s or 0) * 1000},
        )


def weighted_total(figures: Mapping[str, float], statements: list[Statement]) -> float:
    return sum(s.calls * figures[s.name] for s in statements)


def score(workload: list[Statement], base: Trial, trial: Trial) -> dict[str, float]:
    reads = [s for s in workload if not s.writes]
    by_cost = {
        "indexes": len(trial.sizes),
        "unused": len(trial.unused),
        "MB": sum(trial.sizes.values()) / 2**20,
        "RAC": statistics.mean(trial.cost[s.name] / base.cost[s.name] for s in reads),
        "cost": weighted_total(trial.cost, reads) / weighted_total(base.cost, reads),
    }
    if not trial.ms:
        return by_cost
    return by_cost | {
        "RAL": statistics.mean(trial.ms[s.name] / base.ms[s.name] for s in reads),
        "gmean": statistics.geometric_mean(trial.ms[s.name] / base.ms[s.name] for s in reads),
        "time": weighted_total(trial.ms, workload) / weighted_total(base.ms, workload),
        "slower": sum(trial.ms[s.name] > 1.5 * base.ms[s.name] + 1 for s in reads),
    }


def judge(
    cluster: Cluster, database: str, workload: list[Statement], answers: Mapping[str, str], timeout_s: int = 10
) -> dict[str, Trial]:
    """Prints a line for each answer, against a run with no new index, which is returned as "none"."""
    trials = {"none": try_answer(cluster, database, workload, "", timeout_s)}
    for name, answer in answers.items():
        trials[name] = try_answer(cluster, database, workload, answer, timeout_s)
        row = score(workload, trials["none"], trials[name])
        print(f"  {name:20}", "  ".join(f"{key} {value:<6.4g}" for key, value in row.items()), flush=True)
    return trials
