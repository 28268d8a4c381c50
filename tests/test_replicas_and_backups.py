"""stis breaks no replication, standby query or backup."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import (
    BY_OWNER,
    BY_PRICE,
    ITEMS,
    history,
    index_flags,
    revert_all,
    rows,
    send_item,
    status,
    take,
    tune,
    value,
    wait_for,
)
from psycopg import errors

from harness.cluster import private_cluster
from harness.shards import add_server

HASTY = {"stis.naptime": "100ms"}
IMPATIENT = {"hot_standby_feedback": "on", "max_standby_streaming_delay": "100ms", "wal_receiver_status_interval": "1s"}
DEAD = [(False, False)]


def fill(db):
    """With something of every kind that stis stores."""
    assert tune(db, BY_OWNER)
    db.execute("SELECT stis_train(queries => %s), stis_approx_train('items', '{price}')", [[BY_PRICE]])
    send_item(db, b"tracks")
    send_item(db, b'\\,"(\n' * 9000, urgency="alarm")


def stored(db):
    models = "SELECT md5(model) FROM stis_internal.stis_models"
    specs = "SELECT table_name, columns FROM stis_internal.stis_approx_specs"
    return (
        history(db, "start", "create"),
        rows(db, models),
        rows(db, specs),
        rows(db, "SELECT item::text FROM stis_channel.uplink item ORDER BY id"),
    )


def catch_up(primary, standby):
    wanted = value(primary, "SELECT pg_current_wal_flush_lsn()::text")
    wait_for(lambda: value(standby, "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", [wanted]))


def test_a_publication_for_all_tables_keeps_flowing_and_all_is_still_kept(own_cluster):
    settings = {"wal_level": "logical", **HASTY}
    own_cluster.restart(settings)
    with private_cluster({"shared_preload_libraries": ""}) as subscriber, own_cluster.connect() as db:
        db.execute("CREATE PUBLICATION everything FOR ALL TABLES")
        copy, source = (
            subscriber.connect(),
            f"host=127.0.0.1 port={own_cluster.port} user=postgres password={own_cluster.password}",
        )
        copy.execute(f"{ITEMS} WHERE false")
        copy.execute(f"CREATE SUBSCRIPTION s CONNECTION '{source}' PUBLICATION everything")
        wait_for(lambda: value(copy, "SELECT srsubstate = 'r' FROM pg_subscription_rel"))
        fill(db)
        assert rows(db, "SELECT tablename FROM pg_publication_tables") == [("items",)]
        db.execute("INSERT INTO items VALUES (-1)")
        wait_for(lambda: rows(copy, "SELECT FROM items WHERE id = -1"))
        copy.execute("DROP SUBSCRIPTION s")
        before = stored(db)
        for (name,) in rows(db, "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'm'"):
            db.execute(f"REFRESH MATERIALIZED VIEW {name}")
    own_cluster.stop("immediate")
    own_cluster.start(settings)

    with private_cluster({}, own_cluster) as standby, standby.connect() as replica:
        assert stored(replica) == before
        for options in [], ["--inserts"]:
            with own_cluster.database() as name, own_cluster.connect(name) as restored:
                own_cluster.psql(name, standby.client("pg_dump", *options, "postgres"))
                assert stored(restored) == before
                assert [len(item.payload) for item in take(restored, 5)] == [45000, 6]
                restored.execute("SELECT stis_drop_channel('uplink')")


def test_a_restore_of_the_data_alone_with_triggers_disabled_loses_nothing(cluster, database, db):
    assert tune(db, BY_OWNER)
    with cluster.database() as name, cluster.connect(name) as restored:
        for options in ["--schema-only"], ["--data-only", "--disable-triggers"]:
            cluster.psql(name, cluster.client("pg_dump", *options, database))
        restored.execute("SELECT stis_apply()")
        wait_for(lambda: history(restored, "start") == history(db, "start"))


@pytest.mark.parametrize("is_named", [False, True])
def test_a_drop_cancels_no_query_on_a_standby_and_ends_no_transaction(own_cluster, is_named):
    own_cluster.restart(HASTY)
    with own_cluster.connect() as db, ThreadPoolExecutor() as pool:
        assert tune(db, BY_OWNER)
        with (
            private_cluster(IMPATIENT, own_cluster) as standby,
            standby.connect() as reader,
            standby.connect() as idler,
        ):
            if is_named:
                add_server(db, "replica", standby, "postgres")
                db.execute("SELECT stis_add_standby('replica')")
            idler.execute("PREPARE look AS SELECT count(*) FROM items WHERE owner_no = 7; BEGIN")
            before = value(idler, "EXECUTE look")
            report = pool.submit(value, reader, "SELECT count(*), pg_sleep(3) FROM items")
            wait_for(lambda: value(db, "SELECT backend_xmin IS NOT NULL FROM pg_stat_replication"))
            revert_all(db)
            wait_for(lambda: history(db, "revert") and not index_flags(db)[0][0])
            assert report.result() == 30000

            wait_for(lambda: index_flags(db) == DEAD)
            wait_for(lambda: ("let go" if is_named else "named") in (status(db).waiting_for or ""))
            db.execute("INSERT INTO items VALUES (0, 7)")
            catch_up(db, reader)
            assert value(idler, "EXECUTE look") == before + 1 and index_flags(db) == DEAD
            idler.execute("COMMIT")
            if not is_named:
                add_server(db, "replica", standby, "postgres")
                db.execute("SELECT stis_add_standby('replica')")
            wait_for(lambda: not index_flags(db) and not status(db).waiting_for)
            assert len(history(db, "revert")) == 1


def test_an_unnamed_standby_in_the_middle_of_a_cascade_is_noticed(own_cluster):
    own_cluster.restart(HASTY)
    with private_cluster({}, own_cluster) as middle, own_cluster.connect() as db:
        db.execute("SELECT pg_sleep(1)")
        with private_cluster({}, middle) as last:
            assert tune(db, BY_OWNER)
            add_server(db, "last", last, "postgres")
            db.execute("SELECT stis_add_standby('last')")
            revert_all(db)
            wait_for(lambda: "named" in (status(db).waiting_for or ""))
            add_server(db, "middle", middle, "postgres")
            db.execute("SELECT stis_add_standby('middle')")
            wait_for(lambda: not index_flags(db))


def test_a_dump_that_overlaps_a_drop_restores(cluster, database, tuned):
    tuned.execute("CREATE TABLE a (); CREATE TABLE b AS TABLE items")
    assert tune(tuned, BY_OWNER.replace("items", "b"))
    with cluster.connect(database) as blocker, ThreadPoolExecutor() as pool:
        with blocker.transaction():
            blocker.execute("LOCK a")
            dump = pool.submit(cluster.client, "pg_dump", database)
            wait_for(lambda: rows(tuned, "SELECT FROM pg_locks WHERE NOT granted"))
            revert_all(tuned)
            wait_for(lambda: "a dump" in (status(tuned).waiting_for or ""))
            assert index_flags(tuned) == DEAD
        with cluster.database() as copy:
            cluster.psql(copy, dump.result())
    wait_for(lambda: not index_flags(tuned))


def test_making_a_channel_takes_the_right_to_create(db, log_in):
    guest = log_in("guest")
    for call in "stis_send('up', '')", "stis_access('up', 'tracks')":
        with pytest.raises(errors.InsufficientPrivilege) as caught:
            guest.execute(f"SELECT {call}")
    db.execute(caught.value.diag.message_hint.partition(": ")[2])
    assert send_item(guest, b"")


@pytest.mark.parametrize("jobs", ["--single-transaction", "--jobs=3"])
def test_an_owner_dumps_restores_and_drops_what_others_have_made(cluster, database, db, log_in, tmp_path, jobs):
    owner, app = log_in("landlord"), log_in("app")
    db.execute(f"ALTER DATABASE {database} OWNER TO landlord; ALTER TABLE items OWNER TO landlord")
    owner.execute("GRANT CREATE ON SCHEMA stis_channel TO app")
    send_item(app, b"first", channel="other")
    app.execute("GRANT INSERT, SELECT (id) ON stis_channel.other TO pg_monitor")
    fill(db)
    cluster.client("pg_dump", "-U", "landlord", "-Fc", "--no-comments", "-f", tmp_path / "dump", database)
    with cluster.database(options="OWNER landlord") as name, cluster.connect(name, "landlord") as restored:
        cluster.psql(name, "CREATE EXTENSION stis")
        cluster.client("pg_restore", "-U", "landlord", "-d", name, "--exit-on-error", jobs, tmp_path / "dump")
        assert stored(restored) == stored(db)
        assert value(restored, "SELECT has_table_privilege('pg_monitor', 'stis_channel.other', 'INSERT')")
        with cluster.connect(name, "app") as sender:
            assert send_item(sender, b"", channel="other") == 4 and send_item(sender, b"", channel="new")
        restored.execute("SELECT stis_drop_channel('other'); DROP TABLE stis_channel.uplink")


def test_any_role_can_dump_its_part_and_sees_no_model(cluster, database, db, log_in):
    guest = log_in("guest")
    db.execute("SELECT stis_train(queries => %s)", [[BY_PRICE]])
    dump = ["pg_dump", "--exclude-table=items", database]
    assert "stis_models" in cluster.client(*dump) and "stis_models" not in cluster.client(*dump, "-U", "guest")
    for source in "stis_models", "stis_models_rows", "stis_stored_rows('stis_internal.stis_models_rows') AS (a int)":
        with pytest.raises(errors.InsufficientPrivilege):
            guest.execute(f"SELECT * FROM stis_internal.{source}")
    db.execute("GRANT SELECT ON items TO guest")
    assert status(guest).device and rows(
        guest, "SELECT FROM stis_recommend(queries => %s, method => 'ddpg')", [[BY_PRICE]]
    )


def test_stores_with_different_columns_are_not_read_from_one_call(db):
    stores = ["stis_internal.stis_log_rows", "stis_internal.stis_ledger_rows"]
    with pytest.raises(errors.FeatureNotSupported):
        db.execute("SELECT stis_internal.stis_stored_rows(store) FROM unnest(%s::text[]) store", [stores])


def test_a_channel_that_is_copied_alone_gets_new_ids(cluster, database, db):
    sent = [send_item(db, b"old") for _ in range(3)]
    with cluster.database() as name, cluster.connect(name) as copy:
        cluster.psql(name, "CREATE EXTENSION stis;" + cluster.client("pg_dump", "-t", "stis_channel.uplink", database))
        assert send_item(copy, b"new") > max(sent)


def test_a_role_under_a_row_policy_cannot_use_the_channel(db, log_in):
    van = log_in("van")
    send_item(db, b"secret")
    db.execute("GRANT ALL ON stis_channel.uplink TO van; ALTER TABLE stis_channel.uplink ENABLE ROW LEVEL SECURITY")
    with pytest.raises(errors.InsufficientPrivilege):
        take(van)


@pytest.mark.parametrize("target", ["stis_channel.uplink", "ALL TABLES IN SCHEMA stis_channel"])
def test_a_channels_maker_takes_back_what_it_has_granted_and_no_more(db, log_in, target):
    maker, guest = log_in("maker"), log_in("guest")
    db.execute("GRANT CREATE ON SCHEMA stis_channel TO maker")
    send_item(maker, b"")
    maker.execute(f"GRANT SELECT, INSERT, DELETE ON {target} TO guest")
    guest.execute(f"REVOKE ALL ON {target} FROM maker")
    maker.execute(f"REVOKE INSERT ON {target} FROM guest; REVOKE ALL ON {target} FROM pg_database_owner, CURRENT_USER")
    rights = """SELECT grantee::regrole::text, count(*), bool_and(grantor = relowner) FROM pg_class, aclexplode(relacl)
        WHERE relname = 'uplink' AND privilege_type IN ('SELECT', 'INSERT', 'DELETE') GROUP BY 1 ORDER BY 1"""
    assert rows(db, rights) == [("guest", 2, True), ("maker", 3, True), ("pg_database_owner", 3, True)]


def test_nothing_is_lost_in_the_replica_role(db):
    db.execute("SET session_replication_role = replica")
    db.execute("SELECT stis_train(queries => %s)", [[BY_PRICE]])
    with db.cursor().copy("COPY stis_internal.stis_log (action) FROM STDIN") as copy:
        copy.write_row(["create"])
    assert status(db).device and history(db, "create")
    assert value(db, "SHOW session_replication_role") == "replica"


def test_a_channel_in_a_materialized_view_survives_scripts_and_partial_dumps(cluster, database, db, log_in):
    db.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    send_item(db, b"tracks")
    guest = log_in("guest")
    for (name,) in rows(guest, "SELECT format('%I.%I', schemaname, matviewname) FROM pg_matviews"):
        guest.execute(f"REFRESH MATERIALIZED VIEW CONCURRENTLY {name}")
        db.execute(f"REFRESH MATERIALIZED VIEW {name} WITH NO DATA")
    with pytest.raises(errors.FeatureNotSupported):
        db.execute("ALTER TABLE stis_channel.uplink RENAME TO other")
    with cluster.database() as copy:
        cluster.psql(copy, cluster.client("pg_dump", "--exclude-table=stis_channel.*", database))
    assert len(take(db)) == 1
