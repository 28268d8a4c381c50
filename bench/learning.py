"""The learned parts, over several seeds: the policy, advice on new mixes, predicted latency, and the ablations."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from random import Random

from bench.judge import Trial, score, try_answer
from bench.workload import TAXI, Statement, arguments, load_taxi, load_tpc, read_workload, send, tpcds_peers
from harness.cluster import Cluster, Connection

# A method, and the part of the model that it does without.
# Only the library that make bench builds has this function and the setting stis.leave_out.
LAST_SEARCH = """CREATE FUNCTION stis_last_search() RETURNS TABLE (planner_calls bigint, weighted_time_left float8)
    LANGUAGE c AS 'stis'"""
ABLATIONS = [
    ("search", "nothing"),
    ("search", "network"),
    ("ddpg", "nothing"),
    ("ddpg", "network"),
    ("ddpg", "policy_training"),
    ("auto", "nothing"),
    ("auto", "network"),
    ("auto", "policy"),
    ("auto", "plans"),
]
Figures = dict[str, float]


@dataclass(frozen=True)
class Answer:
    steps: list[str]
    time_left: float
    planner_calls: int
    weighted_time_left: float
    seconds: float

    @property
    def script(self) -> str:
        return "\n".join(sorted(self.steps, key=lambda step: (not step.startswith("CREATE"), step)))


@dataclass(frozen=True)
class Setup:
    workload: list[Statement]
    budget: str
    is_captured: bool
    peers: list[Path]
    """Index sets that no training sees."""
    judged: list[tuple[str, str]]
    """The ablations whose answers are really built."""
    mixes: int
    tried: Callable[[str], Trial]

    @property
    def given(self) -> list[Statement] | None:
        return None if self.is_captured else self.workload


def advise(connection: Connection, budget: str, given: list[Statement] | None, method: str, without: str) -> Answer:
    with connection.transaction(force_rollback=True):
        connection.execute(f"SET stis.leave_out = {without}; {LAST_SEARCH}")
        query, start = "SELECT ddl, coalesce(time_saved, 0) FROM stis_recommend(%s, %s, %s, %s)", time.perf_counter()
        steps = connection.execute(query, [budget, *arguments(given), method]).fetchall()
        seconds = time.perf_counter() - start
        ((calls, weighted),) = connection.execute("SELECT * FROM stis_last_search()")
    return Answer([step[0] for step in steps], 1 - sum(step[1] for step in steps), calls, weighted, seconds)


def predicted(connection: Connection, script: str, reads: list[Statement]) -> list[tuple[float, float, bool]]:
    """For each statement, the ratios of cost and of time under the script's indexes, and whether it uses any."""
    query = """SELECT cost_after / cost_before, ms_after / ms_before, cost_after <> cost_before
               FROM stis_what_if(%s, %s)"""
    indexes = [line for line in script.splitlines() if line.upper().startswith("CREATE INDEX")]
    return connection.execute(query, [indexes, [s.text for s in reads]]).fetchall()


def predicted_rac(connection: Connection, answer: Answer, mix: list[Statement]) -> float:
    return statistics.mean(row[0] for row in predicted(connection, answer.script, [s for s in mix if not s.writes]))


def train(connection: Connection, setup: Setup, seed: int, measure: bool) -> Figures:
    connection.execute("SELECT setseed(%s)", [seed / 10])
    query = """SELECT seconds, cost_error, hit_f1, timings, latency_error, planner_latency_error
               FROM stis_train(%s, %s, %s, %s)"""
    report = connection.execute(query, [setup.budget, *arguments(setup.given), measure])
    names = [f"training: {column.name}" for column in report.description or []]
    return {name: value for name, value in zip(names, report.fetchall()[0], strict=True) if value}


def on_new_mixes(connection: Connection, setup: Setup, seed: int) -> Figures:
    """Each keeps about seven statements in ten, with their calls scaled by 1 to 100."""
    dice, ratios = Random(seed), defaultdict(list)
    for _ in range(setup.mixes):
        mix = [
            replace(s, calls=round(s.calls * 10 ** dice.uniform(0, 2))) for s in setup.workload if dice.random() < 0.7
        ]
        auto, search = (advise(connection, setup.budget, mix, method, "nothing") for method in ("auto", "search"))
        ratios["time left"].append(auto.time_left / search.time_left)
        ratios["weighted time left"].append(auto.weighted_time_left / search.weighted_time_left)
        ratios["RAC"].append(predicted_rac(connection, auto, mix) / predicted_rac(connection, search, mix))
        ratios["planner calls"].append(auto.planner_calls / search.planner_calls)
        ratios["seconds"].append(auto.seconds / search.seconds)
    summaries: dict[str, Callable[[list[float]], float]] = {"median": statistics.median, "worst": max}
    return {
        f"new mixes, auto over search: {name}, {kind}": summary(values)
        for name, values in ratios.items()
        for kind, summary in summaries.items()
    }


def on_unseen_sets(connection: Connection, setup: Setup) -> Figures:
    """Mean errors against the judge's ratio of latency, capped at 2, over the statements that a peer's set changes."""
    reads, base, errors = [s for s in setup.workload if not s.writes], setup.tried(""), defaultdict(list)
    for script in (path.read_text() for path in setup.peers):
        trial, by_network = setup.tried(script), predicted(connection, script, reads)
        with connection.transaction(force_rollback=True):
            connection.execute("SET stis.leave_out = network")
            by_effort = predicted(connection, script, reads)
        for statement, (cost, network, is_hit), (_, effort, _) in zip(reads, by_network, by_effort, strict=True):
            if is_hit and statement.name not in base.timed_out:
                actual = min(2, trial.ms[statement.name] / base.ms[statement.name])
                for name, ratio in {"cost": cost, "effort": effort, "network": network}.items():
                    errors[name].append(abs(min(2, ratio) - actual))
    found = {f"unseen sets: error by {name}": statistics.mean(values) for name, values in errors.items()}
    return found | {"unseen sets: pairs": len(errors["cost"])}


def ablations(connection: Connection, setup: Setup, wanted: list[tuple[str, str]]) -> tuple[Figures, dict[str, str]]:
    """Also returns the answers that are to be judged."""
    found, scripts = {}, {}
    for method, without in wanted:
        name, answer = f"{method} without {without}", advise(connection, setup.budget, setup.given, method, without)
        found[f"{name}: predicted RAC"] = predicted_rac(connection, answer, setup.workload)
        found |= {f"{name}: planner calls": answer.planner_calls, f"{name}: seconds": answer.seconds}
        if (method, without) in setup.judged:
            scripts[name] = answer.script
    return found, scripts


def over_seeds(cluster: Cluster, database: str, setup: Setup, seeds: range, measure: bool) -> None:
    figures: dict[str, list[float]] = defaultdict(list)
    for seed in seeds:
        with cluster.database(database) as copy, cluster.connect(copy) as connection:
            connection.execute("CREATE EXTENSION IF NOT EXISTS stis")
            if setup.is_captured:
                send(connection, setup.workload, share=0.1)
            found = train(connection, setup, seed, measure)
            ablated, scripts = ablations(connection, setup, ABLATIONS if setup.is_captured else setup.judged)
            found |= ablated | (on_unseen_sets(connection, setup) if measure else on_new_mixes(connection, setup, seed))
        for name, script in scripts.items():
            row = score(setup.workload, setup.tried(""), setup.tried(script))
            found |= {
                f"{name}: {key}": row[key] for key in ("RAC", "RAL", "time", "MB", "unused", "slower") if key in row
            }
        print(f"  seed {seed}:", "; ".join(f"{name} {value:.3g}" for name, value in found.items()), flush=True)
        for name, value in found.items():
            figures[name].append(value)
    for name, values in sorted(figures.items()):
        print(f"  {name:56}{statistics.median(values):10.3g}  ({min(values):.3g} to {max(values):.3g})")


def taxi(cluster: Cluster, seeds: range, measure: bool) -> None:
    workload = read_workload(TAXI / "workload.sql")
    with cluster.database() as database:
        load_taxi(cluster, database)
        tried = cache(lambda script: try_answer(cluster, database, workload, script, timeout_s=10))
        judged = ABLATIONS if measure else [(method, "nothing") for method in ("search", "ddpg", "auto")]
        peers = sorted((TAXI / "answers").glob("*.sql"))
        over_seeds(cluster, database, Setup(workload, "100MB", True, peers, judged, 10, tried), seeds, measure)


def tpcds(cluster: Cluster, folder: Path, seeds: range, measure: bool) -> None:
    """Without `measure`, the judge runs no query."""
    workload = read_workload(folder / "queries")
    with cluster.database() as database:
        load_tpc(cluster, database, "tpcds", folder)
        tried = cache(lambda script: try_answer(cluster, database, workload, script, timeout_s=10 if measure else None))
        peers = tpcds_peers(folder)
        judged = [("auto" if measure else "ddpg", "nothing")]
        over_seeds(cluster, database, Setup(workload, "1000MB", False, peers, judged, 2, tried), seeds, measure)
