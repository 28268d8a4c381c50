"""stis_approx(), with plain PostgreSQL as the oracle."""

import json
import random

import psycopg
import pytest
from helpers import READINGS, TRAIN_READINGS, approx, rows, value

FILTERS = [
    "true",
    "level BETWEEN 20 AND 300",
    "site IN ('a', 'c') OR level IS NULL",
    "site LIKE 'b%' AND NOT is_ok",
    "taken_at < '2024-01-09 03:00+02' AND extract(hour FROM taken_at) > 6",
    "spot <@ box '(0.2, 0.1), (0.7, 0.9)'",
    "place && ST_MakeEnvelope(10, 50, 10.5, 50.8, 4326)",
    "mood <> 'calm' AND price * 2 > 30",
]
AGGREGATES = "count(*), count(level), sum(price), avg(level), avg(price) FILTER (WHERE mood <> 'wild')"


@pytest.fixture(scope="module")
def trained(cluster):
    """Its tests leave the table as it is."""
    with cluster.database() as name, cluster.connect(name) as db:
        db.execute(f"CREATE EXTENSION stis; ALTER DATABASE {name} SET stis.mode = off; {READINGS.format(rows=100_000)}")
        db.execute(TRAIN_READINGS)
        yield db


@pytest.fixture
def small(db):
    db.execute(f"ALTER DATABASE {db.info.dbname} SET stis.mode = off; {READINGS.format(rows=12_000)}")
    db.execute(TRAIN_READINGS)
    return db


def sources(db, query):
    return {row.source for row in approx(db, query)}


def held(db, where, group, confidence):
    """For each row of the estimate, whether its interval has the true answer."""
    query = f"SELECT {group}, {AGGREGATES} FROM readings WHERE {where} GROUP BY 1"
    truth = {key: values for key, *values in db.execute(query)}
    estimates = approx(db, query, confidence)
    assert {row.source for row in estimates} == {"model"}
    true = (truth[next(iter(row.groups.values()))][number % 5] for number, row in enumerate(estimates))
    pairs = zip(estimates, true, strict=True)
    return [actual is None if row.estimate is None else row.low <= actual <= row.high for row, actual in pairs]


def test_intervals_hold_for_every_kind_of_column_and_filter(trained):
    dice = random.Random(1)
    filters = FILTERS + [
        f"price BETWEEN {n} AND {n + 20} AND taken_at > '2024-01-{dice.randint(1, 9)}'" for n in range(20)
    ]
    outcomes = [it for where in filters for group in ("site", "is_ok") for it in held(trained, where, group, 0.9)]
    assert 0.85 < sum(outcomes) / len(outcomes) < 1


def test_rows_are_named_as_the_query_names_them(trained):
    query = "select SITE as s, Avg(level), count(*) n from Readings r -- all\r\n group by s, r.is_ok order by 2 desc;"
    first, second, *_ = approx(trained, query)
    assert (first.groups, first.aggregate, second.aggregate) == ({"s": "a", "is_ok": False}, "avg(level)", "n")
    (narrow,), (wide,) = (approx(trained, "SELECT sum(price) FROM readings", level) for level in (0.5, 0.99))
    assert narrow.groups == {} and wide.low < narrow.low < narrow.estimate == wide.estimate < narrow.high < wide.high
    assert wide.high - wide.low < 0.05 * wide.estimate


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*), sum(price), avg(level) FROM readings WHERE level > 7800",
        "SELECT count(*), sum(price), avg(level) FROM readings WHERE site = 'none'",
        "SELECT count(*), avg(id) FROM readings WHERE site = 'a'",
        "SELECT count(*) FROM readings WHERE random() < 2",
        "SELECT count(*) FROM readings r WHERE r IS NOT NULL",
        "SELECT sum(CASE WHEN site = 'a' THEN 'NaN' ELSE price END) FROM readings",
    ],
)
def test_what_the_model_cannot_say_is_answered_exactly(trained, query):
    answer = approx(trained, query)
    assert {row.source for row in answer} == {"exact"}
    expected = [
        None if it is None else pytest.approx(float(it), nan_ok=True) for it in trained.execute(query).fetchone()
    ]
    assert [row.estimate for row in answer] == expected == [row.low for row in answer]


def test_equal_values_that_are_stored_differently_are_one_group(trained):
    query = "SELECT CASE WHEN is_ok THEN 1.0 ELSE 1.000 END, count(*) FROM readings GROUP BY 1"
    (row,) = approx(trained, query)
    assert row.source == "model" and row.low <= 100_000 <= row.high


def test_groups_of_one_name_stay_apart_and_their_number_is_limited(trained):
    answer = approx(trained, "SELECT site AS is_ok, count(*) FROM readings r GROUP BY site, r.is_ok")
    assert len(answer) == 8 and answer[0].groups == {"is_ok": "a", "is_ok_2": False}
    trained.execute("CREATE VIEW numbers AS SELECT n FROM generate_series(0, 100000) n")
    with pytest.raises(psycopg.errors.ProgramLimitExceeded):
        approx(trained, "SELECT count(*) FROM numbers GROUP BY n")


def test_training_sees_what_was_committed_after_its_snapshot_and_works_under_a_publication(cluster, database, small):
    small.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    with cluster.connect(database) as other, small.transaction():
        small.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        other.execute("INSERT INTO readings SELECT * FROM readings LIMIT 3000")
        small.execute(TRAIN_READINGS)
    assert value(small, "SELECT table_rows FROM stis_approx_models") == 15_000


def test_an_error_in_a_filter_is_the_querys_own(trained):
    with pytest.raises(psycopg.errors.DivisionByZero):
        approx(trained, "SELECT count(*) FROM readings WHERE 1 / (price - price) > 0")


def test_without_a_model_a_large_table_is_sampled(db):
    db.execute("CREATE TABLE wide WITH (fillfactor = 10) AS SELECT n, n % 7 AS day FROM generate_series(1, 150000) n")
    for where, count in [("n > 50000", 100_000), ("day = 3", 21_429)]:
        (row,) = approx(db, f"SELECT count(*) FROM wide WHERE {where}", 0.9999)
        assert row.source == "sample" and 0.9 * count < row.low <= count <= row.high < 1.1 * count
    assert sources(db, "SELECT count(*) FROM wide WHERE n < 99") == {"exact"}


def test_a_few_new_rows_are_sampled_and_many_retire_the_model(cluster, database, db):
    db.execute(f"ALTER DATABASE {database} SET stis.mode = off; {READINGS.format(rows=40_000)}")
    db.execute("SELECT stis_approx_train('readings', '{}', '{site}')")
    query = "SELECT site = 'new', count(*) FROM readings GROUP BY 1"
    db.execute("INSERT INTO readings (site) SELECT 'new' FROM generate_series(1, 5000)")
    _, new = approx(db, query)
    assert new.source == "model" and 4000 < new.low < 5000 < new.high < 6000
    with cluster.connect(database) as other:
        other.execute("INSERT INTO readings SELECT * FROM readings LIMIT 13000")
        assert sources(db, query) == {"exact"} and value(db, "SELECT state FROM stis_approx_models") == "stale"


@pytest.mark.parametrize(
    "change",
    [
        "DELETE FROM readings WHERE id % 10 = 0",
        "UPDATE readings SET price = 0 WHERE id % 25 = 0",
        "TRUNCATE readings",
        "ALTER TABLE readings ALTER price TYPE float8",
        "ALTER TABLE readings RENAME price TO old; ALTER TABLE readings ADD price numeric(8, 2) DEFAULT 1",
    ],
)
def test_a_change_shows_at_once(cluster, database, small, change):
    query = "SELECT sum(price) FROM readings"
    assert sources(small, query) == {"model"}
    with cluster.connect(database) as other:
        other.execute(change)
        assert sources(small, query) == {"exact"}


def test_a_model_shows_nothing_that_rights_or_policies_hide(small, log_in):
    ann, query = log_in("ann"), "SELECT count(*) FROM readings WHERE price > 10"
    for refused in [query, "SELECT count(*) FROM readings"]:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            approx(ann, refused)
    for refused in [TRAIN_READINGS, "SELECT stis_approx_drop('readings')"]:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            ann.execute(refused)
    small.execute("GRANT SELECT (price) ON readings TO ann")
    assert sources(ann, query) == {"exact"} and not rows(ann, "TABLE stis_approx_models")
    small.execute("GRANT SELECT ON readings TO ann")
    assert sources(ann, query) == {"model"} and rows(ann, "TABLE stis_approx_models")
    small.execute("GRANT ALL ON stis_internal.stis_approx_data TO ann; DELETE FROM readings WHERE id = 1")
    assert not rows(ann, "TABLE stis_internal.stis_approx_data")
    small.execute("SELECT pg_stat_force_next_flush()")
    assert (sources(small, query), sources(ann, query)) == ({"model"}, {"exact"})
    small.execute(TRAIN_READINGS)
    small.execute("ALTER TABLE readings ENABLE ROW LEVEL SECURITY; CREATE POLICY a ON readings USING (site = 'a')")
    assert [(row.estimate, row.source) for row in approx(ann, query)] == [(value(ann, query), "exact")]


def test_models_are_listed_replaced_and_dropped(small):
    small.execute('ALTER TABLE readings RENAME is_ok TO "Is, ""OK"""')
    train = "SELECT model_id FROM stis_approx_train('readings', %s, %s)"
    first = value(small, train, [[" PRICE ", None, "", "level"], ['Is, "OK"']])
    assert first == value(small, train, [["level", "price"], ['"Is, ""OK"""']])
    older, model = rows(small, "TABLE stis_approx_models")
    assert (model.columns, model.group_by, model.state) == (["level", "price"], ['Is, "OK"'], "fresh")
    assert model.table_rows == 12_000 and model.size_bytes > 10_000 and model.coverage > 0.85 and model.age < older.age
    small.execute("SELECT stis_approx_drop('readings', %s)", [first])
    assert [row.model_id for row in rows(small, "TABLE stis_approx_models")] == [older.model_id]


def test_a_partitioned_table_with_columns_in_other_orders(db):
    db.execute("""
        CREATE TABLE trips (day int, fare int) PARTITION BY RANGE (day);
        CREATE TABLE early PARTITION OF trips FOR VALUES FROM (0) TO (5);
        CREATE TABLE late (fare int, day int); ALTER TABLE trips ATTACH PARTITION late FOR VALUES FROM (5) TO (10);
        INSERT INTO trips SELECT n % 10, 100 * (n % 10) + n % 7 FROM generate_series(1, 9000) n""")
    db.execute("SELECT stis_approx_train('trips', group_by => '{day}')")
    answer = approx(db, "SELECT day, avg(fare) FROM trips GROUP BY day")
    assert [(json.dumps(row.groups), round(row.estimate), row.source) for row in answer] == [
        (f'{{"day": {day}}}', 100 * day + 3, "model") for day in range(10)
    ]
    db.execute("DROP TABLE late")
    assert sources(db, "SELECT count(*) FROM trips") == {"exact"}
