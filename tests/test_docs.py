import re

from harness.cluster import ROOT


def test_the_examples_in_the_sql_manual_run(cluster, database):
    examples = re.findall(r"```sql\n(.*?)```", (ROOT / "docs" / "sql.md").read_text(), re.DOTALL)
    output = cluster.psql(database, "".join(examples))
    assert "CREATE INDEX CONCURRENTLY stis_rides_rider_id_idx ON public.rides USING btree (rider_id);" in output
    assert "Index Scan using by_receipt on rides" in output
