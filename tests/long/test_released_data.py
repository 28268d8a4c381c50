"""What the last release has really written opens whole. `make test-upgrade` builds that release from git."""

import subprocess

import pytest
from helpers import (
    BY_OWNER,
    BY_PRICE,
    ITEMS,
    TRANSFERS,
    approx,
    backlog,
    built,
    configure,
    created,
    history,
    rows,
    send_item,
    status,
    take,
    tune,
    value,
    wait_for,
)

from harness.clients import Clients
from harness.cluster import PG_CONFIG, ROOT, installed_path, mirror_server, private_cluster

RELEASE = ROOT / "target" / "released"
BY_CODE = "SELECT * FROM items WHERE code = 'a'"
TOTAL = "SELECT sum(price) FROM items"


def install(checkout, prefix):
    make = ["make", "--silent", "-C", checkout, "install", f"DESTDIR={prefix}", f"PG_CONFIG={PG_CONFIG}"]
    subprocess.run(make, check=True)
    subprocess.run(["chmod", "-R", "a+rX", prefix], check=True)


def install_release(prefix):
    programs = mirror_server(prefix)
    install(RELEASE, prefix)
    return programs


def dumped(db):
    queries = [
        "SELECT item::text FROM stis_channel.uplink item ORDER BY id",
        "SELECT kind, trained_at, device, timings, corrects, model FROM stis_internal.stis_models",
        "SELECT id, table_name, columns, group_by FROM stis_internal.stis_approx_specs",
        "SELECT index_name, definition, state, created_at, measured_speedup, scans FROM stis_indexes",
        "SELECT in_force FROM stis_queue",
        "TABLE stis_history",
    ]
    return [rows(db, query) for query in queries]


def check_that_all_works(db, last_id):
    assert rows(db, "SELECT FROM stis_recommend(queries => %s, method => 'ddpg')", [[BY_PRICE]])
    assert [(item.payload, item.start) for item in take(db, 5)] == [(b"fire", 0), (b"cks", 3)]
    assert send_item(db, b"new") > last_id
    configure(db, mode="auto", naptime="100ms")
    db.execute("SET stis.mode = auto")
    wait_for(lambda: [it.definition for it in history(db, "drop")] == ["USING hash (code)"])
    assert "items USING btree (owner_no)" in built(db)
    wait_for(lambda: value(db, "SELECT tableowner = 'pg_database_owner' FROM pg_tables WHERE tablename = 'uplink'"))
    assert "USING spgist (code)" in [it.definition for it in tune(db, BY_CODE)]


@pytest.mark.timeout(1800)
def test_its_data_directory_and_its_dump_open_whole():
    with private_cluster({}, install=install_release) as cluster:
        with cluster.connect() as db:
            db.execute(f"CREATE EXTENSION stis; {ITEMS}; ANALYZE")
            assert value(db, "SELECT extversion FROM pg_extension WHERE extname = 'stis'") == "0.1.0"
            configure(db, naptime="100ms")
            with Clients(cluster, "postgres", {BY_OWNER: 1, BY_CODE: 1}):
                wait_for(lambda: len(built(db)) == 2)
            configure(db, mode="off")
            db.execute("SELECT stis_train(queries => %s), stis_approx_train('items', '{price}')", [[BY_PRICE]])
            db.execute(TRANSFERS.format(bursts=25))
            db.execute("SELECT stis_train_channel('uplink')")
            send_item(db, b"tracks")
            db.execute("SELECT stis_ack(id, upto) FROM stis_next('uplink', piece_bytes => 3)")
            last_id = send_item(db, b"fire", urgency="alarm")
            before, estimate, waiting = dumped(db), approx(db, TOTAL), backlog(db)
            traffic = rows(db, "SELECT statement_id, query, calls FROM stis_workload ORDER BY 1")
            expected = status(db).statements_expected
            assert estimate[0].source == "model" and len(traffic) >= 2 and expected >= 2
        dump = cluster.client("pg_dump", "postgres")

        cluster.stop()
        install(ROOT, str(cluster.programs).removesuffix(str(installed_path("--bindir"))))
        cluster.start({"stis.mode": "off"})
        with cluster.connect() as db:
            # The new library also serves the old script, until the update.
            assert dumped(db) == before and created(db, [BY_PRICE])
            db.execute("ALTER EXTENSION stis UPDATE")
            assert (dumped(db), approx(db, TOTAL), backlog(db)) == (before, estimate, waiting)
            assert rows(db, "SELECT statement_id, query, calls FROM stis_workload ORDER BY 1") == traffic
            assert status(db).statements_expected == expected
            check_that_all_works(db, last_id)

        with cluster.database() as name, cluster.connect(name) as restored:
            cluster.psql(name, dump)
            assert dumped(restored) == before
            check_that_all_works(restored, last_id)
            wait_for(lambda: value(restored, "SELECT state = 'fresh' FROM stis_approx_models"), 120)
