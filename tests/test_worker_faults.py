"""Faults at random points of the worker's work leave nothing broken."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psycopg
import pytest
from helpers import history, invalid_indexes, rows, status, value, wait_for

from harness.clients import Clients

SETTINGS = {"stis.naptime": "100ms", "stis.mode": "advise", "stis.budget": "1GB", "maintenance_work_mem": "1MB"}
FAULTS = ["cancel", "terminate", "terminate the launcher", "kill", "immediate shutdown", "failing build"]
USERS_INDEXES = """
    SELECT indexrelid::regclass::text, pg_relation_filenode(indexrelid), indisvalid FROM pg_index
    WHERE indrelid = 'items'::regclass AND obj_description(indexrelid) IS NULL AND indexrelid <= %s ORDER BY 1"""
AT_WORK = "SELECT worker_pid FROM stis_status WHERE worker = ANY (%s)"


def give_work(db, dice, number):
    """A new table to index, and some earlier indexes to drop."""
    db.execute(f"CREATE TABLE t{number} AS SELECT * FROM items; ANALYZE t{number}; SELECT stis_reset()")
    for test in "id = 1", "owner_no = 1", "lower(code) = 'a'":
        db.execute(f"SELECT * FROM t{number} WHERE {test}")
    with db.transaction():
        for (index,) in rows(db, "SELECT index_name FROM stis_indexes WHERE state IN ('trial', 'active')"):
            if dice.random() < 0.5:
                db.execute("SELECT stis_revert(%s)", [index])
        db.execute("SELECT stis_apply()")


def strike(cluster, db, fault, tuner):
    if fault == "terminate the launcher":
        db.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type = 'stis launcher'")
    elif fault == "immediate shutdown":
        cluster.stop("immediate")
        cluster.start(SETTINGS)
    elif fault == "kill":
        with suppress(ProcessLookupError):
            os.kill(tuner, signal.SIGKILL)
            with suppress(psycopg.OperationalError):
                db.execute("SELECT pg_sleep(2)")
    elif fault != "failing build":
        db.execute(f"SELECT pg_{fault}_backend(%s)", [tuner])


@pytest.mark.slow
def test_sixty_faults(own_cluster):
    own_cluster.restart(SETTINGS)
    dice = random.Random(4)
    with own_cluster.connect() as db:
        db.execute("CREATE INDEX stis_items_price_a1b2c3 ON items (price); CREATE INDEX twin ON items (id)")
        with suppress(psycopg.errors.UniqueViolation):
            db.execute("CREATE UNIQUE INDEX CONCURRENTLY stis_items_stock_idx ON items (stock)")
        newest = value(db, "SELECT max(indexrelid) FROM pg_index")
        users = rows(db, USERS_INDEXES, [newest])

    with Clients(own_cluster, "postgres", {"UPDATE items SET price = price + 1 WHERE id = 1": 1}, count=1) as clients:
        for number in range(60):
            fault = FAULTS[number % len(FAULTS)]
            with own_cluster.connect() as db:
                limit = 0 if fault == "failing build" else -1
                db.execute(f"ALTER DATABASE postgres SET temp_file_limit = {limit}; SET temp_file_limit = -1")
                failures = len(history(db, "abandon"))
                give_work(db, dice, number)
                clients.mix = {**clients.mix, f"UPDATE t{number} SET stock = 1 WHERE ctid = '(0,1)'": 1}
                # On a fast machine few random moments fall within a build.
                is_aimed = number // len(FAULTS) % 2 and fault != "failing build"
                activities = ["building"] if is_aimed else ["reviewing", "building", "dropping"]
                deadline = time.monotonic() + 60
                while not (at_work := rows(db, AT_WORK, [activities])):
                    assert time.monotonic() < deadline
                time.sleep(0 if is_aimed else dice.uniform(0, 0.15))
                before = history(db)
                strike(own_cluster, db, fault, at_work[0].worker_pid)
            own_cluster.wait_until_ready()
            with own_cluster.connect() as db:
                if fault == "failing build":
                    wait_for(lambda: len(history(db, "abandon")) > failures)  # noqa: B023
                    db.execute("ALTER DATABASE postgres RESET temp_file_limit")
                unfinished = "SELECT FROM stis_internal.stis_ledger WHERE state IN ('building', 'dropping')"
                wait_for(lambda: status(db).worker == "idle" and not rows(db, unfinished))  # noqa: B023
                assert history(db)[: len(before)] == before

    with own_cluster.connect() as db:
        wait_for(lambda: status(db).worker == "idle" and invalid_indexes(db) == ["stis_items_stock_idx"])
        assert rows(db, USERS_INDEXES, [newest]) == users
        stories = {row.index_name: [] for row in history(db) if row.index_name}
        for row in history(db, "start", "create", "abandon", "revert", "drop", "lose"):
            stories[row.index_name].append(row.action)
        endings = Counter(" ".join(story) for story in stories.values())
        print(endings, Counter(row.reason for row in history(db, "abandon")))
        assert set(endings) == {"start create", "start abandon", "start create revert"}
        existing = {name for name in stories if value(db, "SELECT to_regclass(%s)", [name])}
        assert existing == {name for name, story in stories.items() if story[-1] == "create"}
        assert endings["start abandon"] >= 15
