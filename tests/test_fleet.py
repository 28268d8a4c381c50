"""A primary with its standby, and a coordinator with its shards."""

import pytest
from helpers import BY_OWNER, BY_PRICE, built, configure, history, let_cycles_pass, rows, status, value, wait_for
from psycopg import errors

from harness.clients import Clients
from harness.cluster import private_cluster
from harness.shards import add_server, add_shard

PRICE_INDEX, OWNER_INDEX = "items USING btree (price)", "items USING btree (owner_no)"
# An index goes after three idle seconds.
HASTY = {"stis.naptime": "100ms", "stis.half_life": "1s"}


def test_a_primary_builds_for_its_standby_keeps_what_it_uses_and_drops_nothing_while_it_is_away(own_cluster):
    own_cluster.restart(HASTY)
    with private_cluster(HASTY, own_cluster) as standby, own_cluster.connect() as db:
        add_server(db, "replica", standby, "postgres")
        db.execute("SELECT stis_add_standby('replica')")
        with Clients(standby, "postgres", {BY_PRICE: 1}) as readers:
            wait_for(lambda: PRICE_INDEX in built(db))
            assert built(db)[PRICE_INDEX].measured_speedup > 2
            with Clients(own_cluster, "postgres", {BY_OWNER: 1}):
                wait_for(lambda: OWNER_INDEX in built(db))
            wait_for(lambda: history(db, "drop"))
            let_cycles_pass(db, 40)
            assert set(built(db)) == {PRICE_INDEX} and built(db)[PRICE_INDEX].scans > 100
            nodes = rows(db, "SELECT node, kind, error, worker FROM stis_nodes")
            assert nodes[1:] == [("replica", "standby", None, "standby")] and not readers.errors

        standby.stop()
        wait_for(lambda: status(db).waiting_for == "standby replica to answer")
        db.execute("SELECT pg_sleep(6)")
        assert set(built(db)) == {PRICE_INDEX}
        assert "could not connect" in value(db, "SELECT error FROM stis_nodes WHERE node = 'replica'")
        standby.start(HASTY)
        wait_for(lambda: not built(db))
        assert own_cluster.read_log().count("waiting for standby replica") == 1

        with standby.connect() as promoted:
            promoted.execute("SELECT pg_promote()")
            with Clients(standby, "postgres", {BY_OWNER: 1}):
                wait_for(lambda: OWNER_INDEX in built(promoted))
        wait_for(lambda: status(db).waiting_for)
        db.execute("SELECT stis_remove_standby('replica')")
        wait_for(lambda: not status(db).waiting_for)


def test_only_a_superusers_server_for_a_copy_of_this_database_is_a_standby(cluster, database, db, log_in):
    with cluster.database() as other:
        cluster.psql(other, "CREATE EXTENSION stis")
        add_server(db, "other", cluster, other)
        add_server(db, "own", cluster, database)
        user = log_in("dba")
        with pytest.raises(errors.InsufficientPrivilege):
            user.execute("SELECT stis_add_standby('other')")
        with pytest.raises(errors.InsufficientPrivilege):
            user.execute("SELECT stis_internal.stis_standby_news()")
        for server, cause in ("other", "not a physical copy"), ("own", "this very server"):
            with pytest.raises(errors.ObjectNotInPrerequisiteState, match=cause):
                db.execute("SELECT stis_add_standby(%s)", [server])
        with pytest.raises(errors.ObjectNotInPrerequisiteState, match="does not belong to a superuser"):
            db.execute("ALTER SERVER own OWNER TO dba; SELECT stis_add_standby('own')")
        assert value(db, "SELECT count(*) FROM stis_nodes") == 1


def test_each_shard_tunes_its_part_and_the_coordinator_shows_all(cluster, database, db, log_in, own_cluster):
    db.execute("CREATE TABLE spread (LIKE items) PARTITION BY RANGE (id)")
    with own_cluster.database() as far, cluster.database() as near:
        add_shard(db, "spread", "FROM (0) TO (30001)", own_cluster, far)
        add_shard(db, "spread", "FROM (30001) TO (60001)", cluster, near)
        db.execute(
            "INSERT INTO spread SELECT id + n, owner_no, price, state FROM items, generate_series(0, 30000, 30000) n"
        )
        own_cluster.psql(far, "ANALYZE; SELECT stis_reset()")
        cluster.psql(near, "ANALYZE; SELECT stis_reset()")
        by_owner = BY_OWNER.replace("items", "spread")
        db.execute(f"{by_owner}; {BY_PRICE}")
        advised = rows(db, "SELECT node, ddl FROM stis_recommend_all('10MB')")
        assert {row.node: row.ddl.split(" ON public.")[1] for row in advised} == {
            None: f"{PRICE_INDEX};",
            far: "part USING btree (owner_no);",
            near: "part USING btree (owner_no);",
        }

        with own_cluster.connect(far) as first, cluster.connect(near) as second:
            for shard in first, second:
                configure(shard, naptime="100ms")
            with Clients(cluster, database, {by_owner: 1}) as clients:
                wait_for(lambda: built(first) and built(second))
        assert not clients.errors
        assert value(db, "SELECT count(*) FROM stis_nodes WHERE kind = 'shard' AND used_bytes > 0") == 2
        denied = rows(log_in("guest"), "SELECT error, mode FROM stis_nodes WHERE kind = 'shard'")
        assert [("permission denied" in row.error, row.mode) for row in denied] == [(True, None)] * 2

        own_cluster.stop()
        assert [row.node for row in rows(db, "SELECT * FROM stis_recommend_all() WHERE error IS NOT NULL")] == [far]
        own_cluster.start({})
