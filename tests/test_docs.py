import re

from harness.cluster import ROOT


def run_examples(cluster, database, page):
    examples = re.findall(r"```sql\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return cluster.psql(database, "".join(examples))


def test_the_examples_in_the_sql_manual_run(cluster, database):
    output = run_examples(cluster, database, "sql.md")
    assert "CREATE INDEX CONCURRENTLY stis_rides_rider_id_idx ON public.rides USING btree (rider_id);" in output
    assert "Index Scan using by_receipt on rides" in output


def test_the_examples_of_approximate_aggregates_run(cluster, database):
    assert len(re.findall(r"avg\(km\).*model", run_examples(cluster, database, "approximate.md"))) == 3
