"""The worker builds only when it may, and stops for anyone."""

from contextlib import ExitStack
from datetime import datetime, timedelta, timezone

import psycopg
import pytest
from helpers import (
    BY_OWNER,
    ITEMS,
    built,
    configure,
    history,
    index_flags,
    invalid_indexes,
    let_cycles_pass,
    rows,
    status,
    value,
    wait_for,
)

from harness.clients import Clients

# Its trigram index takes many seconds to build.
ESSAYS = """
    CREATE EXTENSION IF NOT EXISTS stis; CREATE EXTENSION pg_trgm;
    CREATE TABLE essays AS
    SELECT n, encode(sha512(n::text::bytea) || sha512((-n)::text::bytea), 'base64') AS body
    FROM generate_series(1, 50000) n;
    ANALYZE essays"""
SEARCH = "SELECT n FROM essays WHERE lower(body) LIKE '%needle%'"
IS_BUILDING = "SELECT FROM pg_stat_progress_create_index WHERE phase LIKE 'building%' AND datname = current_database()"


def start_build(db):
    configure(db, naptime="100ms", budget="1GB", mode="advise")
    db.execute(SEARCH)
    db.execute("SELECT stis_apply()")
    wait_for(lambda: rows(db, IS_BUILDING))


def assert_cleaned_up(db):
    wait_for(lambda: history(db, "abandon"))
    start, end = history(db)[:2]
    assert (start.action, end.action, end.index_name) == ("start", "abandon", start.index_name)
    assert value(db, "SELECT to_regclass(%s)", [start.index_name]) is None


@pytest.fixture(scope="module")
def essays(cluster):
    with cluster.database() as name:
        cluster.psql(name, ESSAYS)
        yield name


@pytest.fixture
def building(cluster, essays):
    """A connection to a database in which the worker is in the middle of a build."""
    with cluster.database(essays) as name, cluster.connect(name) as db:
        start_build(db)
        db.execute("SET lock_timeout = '1s'")
        yield db


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER TABLE essays ADD title text",
        "ALTER TABLE essays ALTER body TYPE int USING 1",
        "DROP TABLE essays",
        "TRUNCATE essays",
        "VACUUM essays",
        "CREATE INDEX ON essays (n)",
        "CREATE INDEX CONCURRENTLY ON other (n)",
    ],
)
def test_a_build_gives_way(building, statement):
    building.execute("CREATE TABLE other (n int)")
    assert status(building).worker == "building" and status(building).progress.startswith("building index")
    building.execute(statement)
    assert_cleaned_up(building)
    assert f"it gave way to process {building.info.backend_pid}" in history(building, "abandon")[0].reason


def test_reads_and_writes_do_not_stop_a_build(cluster, building):
    mix = {"INSERT INTO essays VALUES (0, 'a')": 1, "UPDATE essays SET body = 'b' WHERE ctid = '(0,1)'": 1}
    with Clients(cluster, building.info.dbname, mix) as clients:
        wait_for(lambda: len(history(building)) > 1)
    assert [row.action for row in history(building)][:2] == ["start", "create"] and clients.errors == []


def test_a_parents_index_does_not_adopt_what_a_stopped_build_left(building):
    configure(building, mode="off")
    assert_cleaned_up(building)
    building.execute(
        "CREATE TABLE shelf (LIKE essays) PARTITION BY RANGE (n); ALTER TABLE shelf ATTACH PARTITION essays DEFAULT"
    )
    start_build(building)
    building.execute(f"CREATE INDEX ON shelf {history(building)[-1].definition}")
    assert invalid_indexes(building) == []


def test_an_old_reader_delays_a_drop_and_nothing_else(cluster, database, tuned, send):
    clients = send(BY_OWNER)
    wait_for(lambda: built(tuned))
    with cluster.connect(database) as reader:
        reader.execute("BEGIN; LOCK items IN ACCESS SHARE MODE")
        tuned.execute("SELECT stis_revert(index_name::regclass) FROM stis_indexes")
        clients.mix = {**clients.mix, "SELECT count(*) FROM items": 1}
        wait_for(lambda: status(tuned).statements_expected == 2)
        assert index_flags(tuned) == [(False, True)] and history(tuned, "revert")
    wait_for(lambda: not index_flags(tuned))


def test_the_extension_can_be_dropped(building):
    building.execute("DROP EXTENSION stis")
    wait_for(lambda: not rows(building, "SELECT FROM pg_indexes WHERE tablename = 'essays'"))


def test_turning_it_off_stops_a_build(building):
    configure(building, mode="off")
    assert_cleaned_up(building)


def test_the_database_can_be_copied(cluster, building):
    name = building.info.dbname
    building.close()
    with cluster.database(name) as copy, cluster.connect(copy) as db:
        configure(db, naptime="100ms")
        assert_cleaned_up(db)


@pytest.mark.parametrize("option", ["", "WITH (FORCE)"])
def test_its_owner_can_drop_the_database(cluster, essays, log_in, option):
    owner = log_in("tenant")
    cluster.psql("postgres", f"CREATE DATABASE doomed TEMPLATE {essays} OWNER tenant")
    with cluster.connect("doomed") as db:
        start_build(db)
        pid = db.info.backend_pid
    wait_for(lambda: not rows(owner, "SELECT FROM pg_stat_activity WHERE pid = %s", [pid]))
    owner.execute(f"DROP DATABASE doomed {option}")


def test_a_fast_shutdown_goes_through(own_cluster):
    own_cluster.psql("postgres", ESSAYS)
    with own_cluster.connect() as db:
        start_build(db)
    own_cluster.restart({})
    with own_cluster.connect() as db:
        assert_cleaned_up(db)
    assert "not properly shut down" not in own_cluster.read_log()


def test_one_build_at_a_time(building, tuned, send):
    send(BY_OWNER)
    wait_for(lambda: status(tuned).waiting_for == "a build in another database to end")
    assert history(tuned) == []
    configure(building, mode="off")
    wait_for(lambda: built(tuned))


def test_it_waits_for_its_window(tuned, send):
    start, end = (f"{datetime.now(timezone.utc) + timedelta(hours=hours):%H:%M}" for hours in (2, 3))
    tuned.execute(f"ALTER DATABASE {tuned.info.dbname} SET TimeZone = UTC")
    configure(tuned, window=f"{start}-{end}")
    send(BY_OWNER)
    wait_for(lambda: status(tuned).waiting_for == "stis.window to open")
    let_cycles_pass(tuned, 15)
    assert history(tuned) == []
    configure(tuned, window=f"{end}-{start}")
    wait_for(lambda: built(tuned))
    assert status(tuned).waiting_for is None


def test_it_waits_for_an_old_snapshot(cluster, database, tuned, send):
    with cluster.connect(database) as reader:
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1; SELECT pg_sleep(3)")
        send(BY_OWNER)
        wait_for(lambda: f"old transaction of process {reader.info.backend_pid}" in (status(tuned).waiting_for or ""))
        let_cycles_pass(tuned, 15)
        assert history(tuned) == []
    wait_for(lambda: built(tuned))


def test_it_does_not_queue_for_a_lock(cluster, database, tuned):
    configure(tuned, mode="advise")
    tuned.execute(BY_OWNER)
    with cluster.connect(database) as holder:
        holder.execute("BEGIN; LOCK items IN SHARE UPDATE EXCLUSIVE MODE")
        tuned.execute("SELECT stis_apply()")
        wait_for(lambda: status(tuned).waiting_for == "a lock on public.items")
        assert history(tuned) == []
    wait_for(lambda: history(tuned, "create"))


def test_it_does_not_fill_the_disk(cluster, tuned, request):
    configure(tuned, mode="advise")
    tuned.execute(BY_OWNER)
    (cluster.data / "free_megabytes").write_text("10240")
    request.addfinalizer(lambda: (cluster.data / "free_megabytes").unlink(missing_ok=True))
    tuned.execute("SELECT stis_apply()")
    wait_for(lambda: status(tuned).waiting_for == "disk space for a build on public.items")
    assert history(tuned, "start") == []
    (cluster.data / "free_megabytes").unlink()
    wait_for(lambda: history(tuned, "start"))


def test_a_build_that_fails_is_cleaned_up_and_tried_less_and_less(database, tuned, send):
    tuned.execute(f"ALTER DATABASE {database} SET maintenance_work_mem = '1MB'")
    tuned.execute(f"ALTER DATABASE {database} SET temp_file_limit = 0")
    send(BY_OWNER)
    wait_for(lambda: len(history(tuned, "abandon")) >= 5)
    assert "temp_file_limit" in history(tuned, "abandon")[0].reason
    starts = [row.at for row in history(tuned, "start")]
    assert starts[4] - starts[3] > timedelta(milliseconds=1600)
    tuned.execute(f"ALTER DATABASE {database} RESET ALL")
    configure(tuned, naptime="100ms")
    wait_for(lambda: built(tuned))
    assert invalid_indexes(tuned) == []


@pytest.mark.parametrize(("name", "setting"), [("window", "25:00-01:00"), ("window", "soon"), ("exclude", "a.b.c")])
def test_a_bad_setting_is_refused(db, name, setting):
    with pytest.raises(psycopg.errors.InvalidParameterValue) as fault:
        configure(db, **{name: setting})
    assert fault.value.diag.message_detail and fault.value.diag.message_hint
    assert value(db, f'SHOW "stis.{name}"') == ""


def test_a_revert_takes_the_seat_of_a_review_in_another_database(cluster, tuned, send):
    clients = send(BY_OWNER)
    wait_for(lambda: built(tuned))
    clients.mix = {}
    slow_for_the_worker = f"""
        CREATE EXTENSION stis; {ITEMS};
        CREATE FUNCTION seven() RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_sleep(600) FROM pg_stat_activity WHERE pid = pg_backend_pid() AND backend_type = 'stis tuner';
            RETURN 7;
        END $$"""
    with ExitStack() as stack:
        for _ in range(2):
            other = stack.enter_context(cluster.database())
            with cluster.connect(other) as connection:
                configure(connection, naptime="100ms", mode="advise")
                connection.execute(slow_for_the_worker)
            stack.enter_context(Clients(cluster, other, {"SELECT * FROM items WHERE owner_no = seven()": 1}, count=1))
        wait_for(lambda: value(tuned, "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'") == 2)
        tuned.execute("SELECT stis_revert(index_name::regclass) FROM stis_indexes")
        wait_for(lambda: history(tuned, "revert"))
