"""The transfer queue, one step at a time."""

import random
import time

import psycopg
import pytest
from helpers import ack, advice, backlog, rows, send_item, take, value
from psycopg import errors


def payloads(items):
    return [item.payload.decode().strip() for item in items]


def test_alarms_go_first_and_the_rest_by_level_and_size(db):
    db.execute("SELECT stis_access('uplink', CASE WHEN n > 5 THEN 'Hot' ELSE 'warm' END) FROM generate_series(1, 50) n")
    for name, size, kind, urgency in [
        ("large", 90_000, "hot", "requested"),
        ("cold", 1, "cold", "normal"),
        ("cold too", 1, "other", "normal"),
        ("warm", 1, "warm", "normal"),
        ("hot", 1, "hot", "normal"),
        ("asked", 1, "cold", " Requested "),
        ("alarm", 900_000, "cold", "ALARM"),
    ]:
        send_item(db, name.encode().ljust(size), kind, urgency)
    assert backlog(db) == [1, 2, 1, 1, 2]
    taken = take(db, 10)
    assert payloads(taken) == ["alarm", "asked", "hot", "warm", "cold", "cold too", "large"]
    assert [item.level for item in taken] == [1, 2, 3, 4, 5, 5, 2]
    assert value(db, "SELECT stis_ack_batch(%s)", [[item.id for item in taken] * 2]) == 7
    assert (backlog(db), backlog(db, "delivered"), take(db)) == ([0] * 5, [1, 2, 1, 1, 2], [])


def test_an_access_lifts_the_items_that_are_already_waiting(db):
    for kind in "a", "b", "a", "b":
        send_item(db, kind.encode(), kind)
    assert payloads(take(db)) == ["a"]
    db.execute("SELECT stis_access('uplink', 'b')")
    assert payloads(take(db, 3)) == ["b", "b", "a"]


def test_batches_and_single_calls_give_one_order_over_many_classes(db):
    dice = random.Random(3)
    for channel in "one", "two":
        db.execute("SELECT stis_access(%s, (n * n / 300)::text) FROM generate_series(1, 90) n", [channel])
    for number in range(600):
        item = (str(number).encode().ljust(dice.randrange(3000)), str(dice.randrange(40)))
        urgency = dice.choices(["alarm", "requested", "normal"], [1, 2, 17])[0]
        for channel in "one", "two":
            send_item(db, *item, urgency, channel)
    singly = [item for _ in range(600) for item in take(db, channel="one")]
    assert payloads(singly) == payloads(take(db, 250, channel="two") + take(db, 999, channel="two"))
    assert len({item.id for item in singly}) == 600


def test_an_alarm_gets_in_between_the_pieces_of_a_large_item(db):
    whole = random.Random(1).randbytes(20_000) + bytes(300_000)
    db.execute("CREATE TABLE files AS SELECT %s::bytea AS compressed", [whole])
    db.execute("SELECT stis_send('uplink', compressed) FROM files; DROP TABLE files")
    pieces = []
    while items := take(db, piece_bytes=100_000):
        assert (items[0].level == 1 or not take(db)) and ack(db, items[0])
        pieces += items
        if len(pieces) == 1:
            send_item(db, b"fire", urgency="alarm")
    assert pieces.pop(1).payload == b"fire"
    assert b"".join(piece.payload for piece in pieces) == whole
    assert [(it.start, it.size, it.tries) for it in pieces] == [(n * 100_000, 320_000, 1) for n in range(4)]


def test_a_late_word_on_one_piece_does_not_count_for_the_next(db):
    send_item(db, b"0123456789")
    (late,) = take(db, lease="1 ms", piece_bytes=4)
    time.sleep(0.01)
    assert ack(db, take(db, piece_bytes=4)[0])
    (rest,) = take(db)
    assert not ack(db, late)
    with pytest.raises(errors.InvalidParameterValue, match="upto"):
        db.execute("SELECT stis_ack(%s)", [late.id])
    assert rest.payload == b"456789" and ack(db, rest)


@pytest.mark.parametrize("urgency", ["alarm", "normal"])
def test_an_item_that_keeps_failing_is_set_aside_and_can_be_tried_again(db, urgency):
    item = send_item(db, b"poison", urgency=urgency)
    assert not value(db, "SELECT stis_ack(%s)", [item])
    for attempt in range(1, 6):
        assert [it.tries for it in take(db, lease="1 ms")] == [attempt]
        time.sleep(0.01)
    assert (take(db), sum(backlog(db)), sum(backlog(db, "set_aside"))) == ([], 0, 1)
    assert rows(db, "SELECT id, payload, tries FROM stis_set_aside") == [(item, b"poison", 5)]
    db.execute("SET stis.max_tries = 1")
    assert value(db, "SELECT stis_retry(%s)", [item])
    assert [it.level for it in take(db)] == [1 if urgency == "alarm" else 5]
    assert value(db, "SELECT stis_retry(%s)", [item]) and not take(db)
    assert value(db, "SELECT stis_ack(%s)", [item]) and not rows(db, "SELECT FROM stis_set_aside")


def test_an_overdue_item_gets_every_second_turn_but_never_an_alarms(db):
    for _ in range(3):
        send_item(db, b"old".ljust(50_000))
    time.sleep(0.05)
    db.execute("SELECT stis_send('uplink', 'new', urgency => 'requested') FROM generate_series(1, 9)")
    db.execute("SELECT stis_send('uplink', 'alarm', urgency => 'alarm') FROM generate_series(1, 2)")
    db.execute("SET stis.max_wait = '40ms'")
    order = payloads(take(db, 8))
    assert order[:2] == ["alarm"] * 2 and order[2:] in (["old", "new"] * 3, ["new", "old"] * 3)


def test_it_follows_the_callers_transaction_and_waits_for_no_other(cluster, database, db):
    send_item(db, b"first")
    with cluster.connect(database) as other:
        other.execute("SET lock_timeout = '1s'")
        with db.transaction(force_rollback=True):
            send_item(db, b"never")
            db.execute("SELECT stis_access('uplink', 'a')")
            assert payloads(take(db, 5)) == ["first", "never"]
            other.execute("SELECT stis_access('uplink', 'a')")
            assert not take(other)
        (item,) = take(other, 5)
        with other.transaction(force_rollback=True):
            assert ack(other, item) and not ack(db, item)
        assert item.tries == 1 and ack(db, item)


def test_serializable_senders_do_not_fail_each_other(cluster, database, db):
    send_item(db, b"first")
    with cluster.connect(database) as other:
        for connection in db, other:
            connection.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
            connection.execute("SELECT stis_send('uplink', 'x'), stis_access('uplink', 'a')")
        for connection in db, other:
            connection.execute("COMMIT")
    assert sum(backlog(db)) == 3


def test_consumers_are_woken_unless_a_backlog_will_bring_them_back(cluster, database, db):
    with cluster.connect(database) as listener:
        listener.execute("LISTEN Uplink")

        def wakes(**options):
            send_item(db, b"x", **options)
            return len(list(listener.notifies(timeout=0.2)))

        assert [wakes(channel=" UPLINK "), wakes(), wakes(urgency="alarm")] == [1, 0, 1]
        assert len(take(db, 5)) == 3 and wakes() == 1


def test_rights_are_per_channel(db, log_in):
    depot, van, stranger = log_in("depot"), log_in("van"), log_in("stranger")
    db.execute("GRANT CREATE ON SCHEMA stis_channel TO depot, stranger")
    item = send_item(depot, b"secret")
    send_item(stranger, b"own", channel="other")
    for call in "stis_send('uplink', 'x')", "stis_next('uplink')", "stis_access('uplink', 'a')":
        with pytest.raises(errors.InsufficientPrivilege) as caught:
            van.execute(f"SELECT {call}")
        assert "ON stis_channel.uplink TO van" in caught.value.diag.message_hint
    depot.execute("GRANT SELECT, DELETE ON stis_channel.uplink TO van")
    assert payloads(take(van)) == ["secret"]
    assert not value(stranger, "SELECT stis_ack(%s) OR stis_retry(%s)", [item, item])
    assert {row.channel for row in rows(stranger, "TABLE stis_queue")} == {"other"}
    for statement in "TABLE stis_channel.uplink", "SELECT stis_drop_channel('uplink')":
        with pytest.raises(errors.InsufficientPrivilege):
            stranger.execute(statement)
    with pytest.raises(errors.InsufficientPrivilege):
        depot.execute("ALTER TABLE stis_channel.uplink ADD extra int")
    assert value(depot, "SELECT stis_ack(%s)", [item])
    depot.execute("SELECT stis_drop_channel('uplink')")
    assert not backlog(van)


def test_any_name_stays_a_name(db):
    name = "车\"; drop table items; --'"
    send_item(db, b"", name, channel=name)
    assert [(item.payload, item.kind) for item in take(db, channel=name)] == [(b"", name)]
    assert value(db, "SELECT DISTINCT channel FROM stis_queue") == name


def test_a_payload_past_the_limit_is_refused(db):
    with pytest.raises(errors.ProgramLimitExceeded, match="the limit is 256 MB"):
        db.execute("SELECT stis_send('uplink', repeat(repeat('x', 1024), 256 * 1024)::bytea || 'x'::bytea)")


def test_rows_and_changes_made_by_hand_break_nothing(db):
    send_item(db, b"sound")
    db.execute("""
        INSERT INTO stis_channel.uplink (id, shelf, sent_at, delivered, piece_bytes, tries, level, accesses, payload)
        SELECT ('{-9223372036854775808, 9223372036854775807, 0}'::int8[])[n % 3 + 1] / n, shelf, '-infinity',
               2147483647 / n, -n, -n, 77 * n, 'NaN', CASE WHEN n % 2 = 0 THEN 'x'::bytea END
        FROM unnest('{9223372036854775807, -9223372036854775808, 1, 1023, 256}'::int8[]) WITH ORDINALITY odd (shelf, n)
        ON CONFLICT DO NOTHING;
        INSERT INTO stis_channel.uplink (id, shelf, sent_at, tries) VALUES (-99, 256, now(), 99);
        ALTER TABLE stis_channel.uplink ADD extra int; ALTER TABLE stis_channel.uplink DROP extra""")
    db.execute("CREATE INDEX ON stis_channel.uplink (class); REINDEX TABLE stis_channel.uplink")
    taken = take(db, 10)
    assert "sound" in payloads(taken) and any([ack(db, item) for item in taken]) and backlog(db)
    db.execute("ALTER TABLE stis_channel.uplink DROP accesses")
    with pytest.raises(psycopg.Error, match="has been altered"):
        take(db)
    send_item(db, b"x", channel="other")
    assert sum(backlog(db)) == 1 and not value(db, "SELECT stis_ack(12345)")


def test_advice_leaves_channels_alone(db):
    db.execute("SELECT stis_send('uplink', 'x', n::text) FROM generate_series(1, 30000) n; ANALYZE")
    assert not advice(db, ["SELECT * FROM stis_channel.uplink WHERE class = '7'"])


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_busy_consumer_overlooks_no_alarm_that_is_sent_or_comes_back(cluster, database, db, isolation):
    # Many classes make a survey slow, and so it stands for long.
    db.execute("SELECT count(stis_send('uplink', 'x', n::text)) FROM generate_series(1, 3000) n")

    def levels(count=1):
        return {take(db)[0].level for _ in range(count)}

    assert levels(200) == {5}
    with cluster.connect(database) as other:
        for _ in range(10):
            db.execute(f"BEGIN ISOLATION LEVEL {isolation}; SELECT")
            alarm = send_item(other, b"fire", urgency="alarm")
            with other.transaction(force_rollback=True):
                assert take(other)[0].id == alarm and levels(3) == {5}
            db.execute("COMMIT")
            with db.transaction():
                with db.transaction(force_rollback=True):
                    assert levels() == {1}
                assert levels() == {1}
            assert levels(3) == {5} and value(other, "SELECT stis_retry(%s)", [alarm])
            with other.transaction(force_rollback=True):
                assert value(other, "SELECT stis_ack(%s)", [alarm]) and levels(3) == {5}
            assert levels() == {1}

            db.execute(f"BEGIN ISOLATION LEVEL {isolation}; SELECT")
            send_item(other, b"smoke", urgency="alarm")
            during = levels(3)
            db.execute("COMMIT")
            assert during | levels() == {1, 5}


def test_a_consumers_own_row_lock_does_not_keep_it_from_acknowledging(db):
    send_item(db, b"x")
    with db.transaction():
        (item,) = take(db)
        db.execute("SELECT FROM stis_channel.uplink FOR UPDATE")
        assert ack(db, item)
