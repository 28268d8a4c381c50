import re
from contextlib import suppress
from threading import Timer

from helpers import BY_OWNER

from harness.cluster import ROOT, private_cluster


def examples(page):
    return "".join(re.findall(r"```sql\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))


def run_examples(cluster, database, page):
    return cluster.psql(database, examples(page))


def test_the_examples_in_the_sql_manual_run(cluster, database):
    output = run_examples(cluster, database, "sql.md")
    assert "CREATE INDEX CONCURRENTLY stis_rides_rider_id_idx ON public.rides USING btree (rider_id);" in output
    assert "Index Scan using by_receipt on rides" in output


def test_the_examples_of_approximate_aggregates_run(cluster, database):
    assert len(re.findall(r"avg\(km\).*model", run_examples(cluster, database, "approximate.md"))) == 3


def test_the_examples_of_the_queue_run_and_its_loop_forwards_an_item(cluster, database):
    assert "engine fire|default|1|t" in run_examples(cluster, database, "queue.md")
    (loop,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "queue.md").read_text(), re.DOTALL)
    names, sent = {}, []
    exec(loop, names)

    def transmit(item, start, size, payload):
        sent.append(payload)
        if len(sent) == 2:
            raise StopIteration
        Timer(0.3, cluster.psql, [database, "SELECT stis_send('uplink', 'later')"]).start()

    with cluster.connect(database) as connection, suppress(StopIteration):
        names["forward"](connection, transmit)
    assert sent == [b"last night's tracks", b"later"]


def test_the_examples_of_the_readme_and_of_training_run(cluster, database, db):
    db.execute(f"DROP EXTENSION stis; {BY_OWNER}")
    assert "CREATE INDEX" in run_examples(cluster, database, "../README.md")
    assert "CREATE INDEX" in run_examples(cluster, database, "learning.md")


def test_the_examples_for_production_run(own_cluster):
    with private_cluster({}, own_cluster) as standby:
        address = f"host '127.0.0.1', port '{standby.port}', dbname 'postgres'"
        script = examples("production.md").replace("host 'replica.example', dbname 'shop'", address)
        assert "replica|standby||standby" in own_cluster.psql("postgres", script.replace("secret", standby.password))
