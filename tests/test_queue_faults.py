"""The transfer queue under concurrency, kills, crashes and dumps."""

import os
import random
import signal
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from threading import Event

import psycopg
import pytest
from helpers import ack, attempts, backlog, send_item, take, value

LEASE = 0.3
TAKE = f"SELECT *, statement_timestamp(), clock_timestamp() FROM stis_next('uplink', %s, '{LEASE} s', 3000)"


def test_nothing_is_lost_undone_or_leased_twice_through_kills_and_crashes(own_cluster):
    own_cluster.psql("postgres", "ALTER DATABASE postgres SET stis.max_tries = 1000; CREATE TABLE sent (id int8)")
    done, leases, received = Event(), defaultdict(list), defaultdict(dict)

    def keep(step, seed):
        dice = random.Random(seed)
        while not done.is_set():
            with suppress(psycopg.OperationalError), own_cluster.connect() as connection:
                connection.execute(f"SET application_name = {step.__name__}")
                while not done.is_set():
                    step(connection, dice)
            time.sleep(0.05)

    def produce(connection, dice):
        with connection.transaction(force_rollback=dice.random() < 0.3):
            for _ in range(dice.randint(1, 4)):
                urgency = dice.choice(["alarm", "requested", "normal", "normal"])
                item = send_item(connection, bytes(dice.choice([10, 700, 8000])), dice.choice("abc"), urgency)
                connection.execute("INSERT INTO sent VALUES (%s)", [item])
        time.sleep(0.002)

    def consume(connection, dice):
        taken = connection.execute(TAKE, [dice.randint(1, 5)]).fetchall()
        for item, _, _, _, start, upto, size, _, before, after in taken:
            leases[item, start].append((before.timestamp(), after.timestamp()))
            if dice.random() < 0.95:
                received[item][start] = (upto, size)
                connection.execute("SELECT stis_ack(%s, %s)", [item, upto])

    with ThreadPoolExecutor(6) as pool:
        running = [pool.submit(keep, step, seed) for seed, step in enumerate([produce] * 2 + [consume] * 4)]
        try:
            for turn in range(12):
                time.sleep(0.5)
                own_cluster.wait_until_ready()
                with suppress(psycopg.OperationalError), own_cluster.connect() as admin:
                    consumer = value(admin, "SELECT min(pid) FROM pg_stat_activity WHERE application_name = 'consume'")
                    if consumer:
                        os.kill(consumer, signal.SIGKILL if turn % 4 == 1 else signal.SIGTERM)
        finally:
            done.set()
        for thread in running:
            thread.result()

    own_cluster.wait_until_ready()
    with own_cluster.connect() as connection:
        for _ in attempts(120):
            if not value(connection, "SELECT sum(waiting + leased) FROM stis_queue"):
                break
            consume(connection, random.Random())
        committed = {item for (item,) in connection.execute("TABLE sent")}
    assert len(committed) > 200 and set(received) == committed
    assert "reinitializing" in own_cluster.read_log()
    for pieces in received.values():
        assert sum(upto - start for start, (upto, _) in pieces.items()) == pieces[0][1]
    pairs = [pair for times in leases.values() for pair in pairwise(sorted(times))]
    assert pairs and all(later[1] >= earlier[0] + LEASE for earlier, later in pairs)


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
def test_a_consumer_that_sleeps_until_notified_misses_nothing(cluster, database, isolation):
    def produce(seed):
        dice = random.Random(seed)
        with cluster.connect(database) as connection:
            for _ in range(400):
                send_item(connection, b"x")
                time.sleep(dice.random() * 0.002)

    with cluster.connect(database) as consumer, ThreadPoolExecutor(3) as pool:
        consumer.execute(f"LISTEN uplink; SET default_transaction_isolation = '{isolation}'")
        senders, count = [pool.submit(produce, seed) for seed in range(3)], 0
        while count < 1200:
            items = take(consumer, 3)
            count += sum(ack(consumer, item) for item in items)
            if len(items) < 3 and count < 1200:
                assert list(consumer.notifies(timeout=10, stop_after=1))
        assert [sender.result() for sender in senders] == [None] * 3


def test_waiting_items_their_progress_and_the_rights_survive_a_dump(cluster, database, db, log_in):
    depot = log_in("depot")
    db.execute("GRANT CREATE ON SCHEMA stis_channel TO depot")
    sent = [send_item(depot, b"0123456789"), send_item(depot, bytes(50_000), "tracks")]
    ack(depot, take(depot, piece_bytes=4)[0])
    depot.execute("SELECT stis_access('uplink', 'tracks')")
    with pytest.raises(psycopg.errors.DependentObjectsStillExist):
        db.execute("DROP EXTENSION stis")
    with cluster.database() as copy:
        cluster.psql(copy, cluster.client("pg_dump", database))
        with cluster.connect(copy, "depot") as restored:
            assert [(it.payload, it.level) for it in take(restored, 5)] == [(b"456789", 5), (bytes(50_000), 3)]
            assert send_item(restored, b"new") > max(sent)


def test_it_works_without_preloading_and_in_a_prepared_transaction(own_cluster):
    own_cluster.restart({"shared_preload_libraries": "", "max_prepared_transactions": 1})
    own_cluster.psql("postgres", "BEGIN; SELECT stis_send('uplink', 'x'); PREPARE TRANSACTION 'a'; COMMIT PREPARED 'a'")
    with own_cluster.connect() as connection:
        assert ack(connection, take(connection)[0]) and backlog(connection, "mean_wait") == [None] * 5
