"""stis_approx() over shards, after a restore, and with the worker."""

import psycopg
import pytest
from helpers import READINGS, TRAIN_READINGS, approx, configure, rows, value, wait_for

from harness.cluster import private_cluster
from harness.shards import add_shard

BY_HOUR = "SELECT extract(hour FROM at) BETWEEN 12 AND 24, count(*), avg(fare) FROM trips WHERE {} GROUP BY 1"


@pytest.fixture(scope="module")
def shard_server():
    with private_cluster({"stis.mode": "off"}) as running:
        yield running


@pytest.fixture
def sharded(db, shard_server):
    """A third of `trips` is here, and a third on each of two shards."""
    db.execute("CREATE TABLE trips (city int, at timestamptz, fare int) PARTITION BY LIST (city)")
    db.execute("CREATE TABLE here PARTITION OF trips FOR VALUES IN (0)")
    with shard_server.database() as first, shard_server.database() as second:
        for city, database in (1, first), (2, second):
            add_shard(db, "trips", f"IN ({city})", shard_server, database)
        db.execute("""INSERT INTO trips
                      SELECT n % 3, '2024-01-01'::timestamptz + n * interval '1 min', n % 3 * 50 + n % 41
                      FROM generate_series(1, 18000) n""")
        db.execute("SELECT postgres_fdw_disconnect_all()")
        db.shards = first, second
        yield db


def test_each_shard_trains_and_answers_for_its_part(sharded, shard_server):
    parts = rows(sharded, "SELECT * FROM stis_approx_train('trips', '{at, fare}')")
    assert [part.table_rows for part in parts] == [6000] * 3
    with shard_server.connect(sharded.shards[0]) as shard:
        assert value(shard, "SELECT state FROM stis_approx_models") == "fresh"
    sharded.execute("SET TimeZone = 'Asia/Kathmandu'")
    query = BY_HOUR.format("at < now() AND extract(hour FROM at) BETWEEN 9 AND 20")
    truth = [float(it) for _, *values in sorted(sharded.execute(query)) for it in values]
    answer = approx(sharded, query, 0.9999)
    assert {row.source for row in answer} == {"model"}
    assert all(0.9 * it < row.low <= it <= row.high < 1.1 * it for row, it in zip(answer, truth, strict=True))


def test_a_function_that_might_do_harm_there_is_not_sent(sharded):
    sharded.execute("SELECT stis_approx_train('trips')")
    query = f"SELECT count(*) FROM trips WHERE current_setting(left('port', 4 + fare * 0)) = '{sharded.info.port}'"
    assert [(row.estimate, row.source) for row in approx(sharded, query)] == [(18000, "exact")]
    assert approx(sharded, """SELECT count(*) FROM trips WHERE fare::text COLLATE "C" > '1'""")[0].source == "exact"


def test_a_shard_without_stis_is_read_exactly_and_one_that_is_down_is_an_error(sharded, shard_server):
    sharded.execute("SELECT stis_approx_train('trips')")
    shard_server.psql(sharded.shards[1], "DROP EXTENSION stis")
    assert [(row.estimate, row.source) for row in approx(sharded, "SELECT count(*) FROM trips")] == [(18000, "exact")]
    shard_server.psql("postgres", f"ALTER DATABASE {sharded.shards[0]} ALLOW_CONNECTIONS false")
    sharded.execute("SELECT postgres_fdw_disconnect_all()")
    with pytest.raises(psycopg.OperationalError, match="could not connect to server"):
        approx(sharded, "SELECT count(*) FROM trips")


@pytest.mark.slow
def test_the_worker_trains_a_restored_model_and_forgets_that_of_a_dropped_table(cluster, database, db):
    db.execute(READINGS.format(rows=6000))
    db.execute(TRAIN_READINGS)
    dump = cluster.client("pg_dump", database)
    assert "stis_approx_specs" in dump and "stis_approx_data" not in dump
    with cluster.database() as partial:
        cluster.psql(partial, cluster.client("pg_dump", "--exclude-table=readings", database))
    with cluster.database() as copy, cluster.connect(copy) as restored:
        cluster.psql(copy, dump)
        assert value(restored, "SELECT state FROM stis_approx_models") == "untrained"
        configure(restored, naptime="100ms")
        wait_for(lambda: value(restored, "SELECT state FROM stis_approx_models") == "fresh", 120)
        restored.execute("DROP TABLE readings")
        wait_for(lambda: not rows(restored, "TABLE stis_internal.stis_approx_data"))


@pytest.mark.slow
def test_the_worker_trains_a_stale_model_again(tuned):
    configure(tuned, mode="advise")
    tuned.execute(READINGS.format(rows=6000))
    tuned.execute(TRAIN_READINGS)
    tuned.execute("INSERT INTO readings (site) SELECT 'new' FROM generate_series(1, 6000)")
    query = "SELECT count(*) FROM readings WHERE site = 'new'"
    wait_for(lambda: approx(tuned, query)[0].source == "model", 120)
    assert approx(tuned, query)[0].estimate == pytest.approx(6000, rel=0.02)
