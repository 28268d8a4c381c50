"""Small databases where index advisors go wrong. Each folder in cases/ says what is right."""

import json
import re
from pathlib import Path

import pytest

CASES = sorted((Path(__file__).parent / "cases").iterdir())
PLANNED = re.compile(r"SELECT|WITH|UPDATE|DELETE|EXECUTE")
ADVICE = "SELECT coalesce(json_agg(r), '[]') FROM stis_recommend(budget => '1GB') r"


def plan_cost(cluster, database, workload):
    explained = "\n".join(f"\\echo @@\nEXPLAIN {line}" if PLANNED.match(line) else line for line in workload)
    plans = cluster.psql(database, f"ANALYZE; BEGIN;\n{explained}\nROLLBACK;").split("@@")[1:]
    return sum(float(re.findall(r"\.\.([\d.]+) rows", plan)[0]) for plan in plans)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_advice_runs_matches_the_reference_and_is_not_repeated(cluster, database, case):
    workload, reference = (case / "workload.sql").read_text().splitlines(), (case / "expected.sql").read_text()
    cluster.psql(database, (case / "setup.sql").read_text())
    with cluster.database(database) as copy:
        cluster.psql(copy, reference)
        reference_cost = plan_cost(cluster, copy, workload)

    cluster.psql(database, "\n".join(["SELECT stis_reset();", *workload]))
    steps = json.loads(cluster.psql(database, ADVICE))
    assert bool(steps) == ("CREATE INDEX" in reference)
    cluster.psql(database, "\n".join(step["ddl"] for step in steps))
    assert [step for step in json.loads(cluster.psql(database, ADVICE)) if step["action"] != "drop"] == []
    assert plan_cost(cluster, database, workload) <= 1.5 * reference_cost
