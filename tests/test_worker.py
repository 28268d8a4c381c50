"""The worker follows the traffic, and checks what it did."""

import psycopg
import pytest
from helpers import (
    BY_OWNER,
    DRAWS,
    MISJUDGED,
    built,
    configure,
    evenly,
    history,
    let_cycles_pass,
    rows,
    settle,
    status,
    value,
    wait_for,
)

from harness.clients import Clients

OWNER_INDEX = "items USING btree (owner_no)"
BY_CODE = "SELECT * FROM items WHERE code = 'c4ca4238a0b923820dcc509a6f75849b'"
WRITE = "UPDATE items SET stock = stock + 1 WHERE id = (SELECT (random() * 30000)::int)"
# Its index has the size of that for BY_OWNER, and the budget has room for one.
BY_SHELF = "SELECT * FROM parts WHERE shelf = 7"
SHELF_INDEX = "parts USING btree (shelf)"


@pytest.fixture
def tight(tuned):
    tuned.execute("CREATE TABLE parts AS SELECT id, owner_no AS shelf, code FROM items; ANALYZE parts")
    configure(tuned, budget="400kB")
    return tuned


def test_it_builds_verifies_and_logs(cluster, tuned, send):
    send(BY_OWNER, WRITE)
    wait_for(lambda: built(tuned))
    assert [row.action for row in history(tuned)] == ["start", "create", "verify"]
    wait_for(lambda: built(tuned)[OWNER_INDEX].scans > 0)
    index = built(tuned)[OWNER_INDEX]
    assert index.predicted_speedup > 2 and index.measured_speedup > 2 and index.measured_ms_per_hour > 0
    assert sum(index.scans_by_day.values()) == index.scans
    assert status(tuned).used_bytes == index.size_bytes
    (statement,) = history(tuned, "verify")[0].statement_ids
    assert value(tuned, "SELECT query FROM stis_workload WHERE statement_id = %s", [statement]) == BY_OWNER
    lines = [line for line in cluster.read_log().splitlines() if index.index_name in line]
    assert [line.split("stis: ")[1].split()[0] for line in lines] == ["start", "create", "verify"]
    assert "= 7" not in str(lines) + str(history(tuned))


def test_a_one_off_query_gets_no_index(tuned, send):
    send(WRITE)
    let_cycles_pass(tuned, 3)
    tuned.execute(BY_OWNER)
    let_cycles_pass(tuned, 40)
    assert history(tuned) == []


def test_steady_traffic_changes_nothing(tuned, send):
    send(BY_OWNER, BY_CODE, WRITE, "SELECT sum(price) FROM items", "SELECT * FROM items ORDER BY price DESC LIMIT 3")
    wait_for(lambda: len(built(tuned)) >= 3)
    settle(tuned)
    before = history(tuned)
    let_cycles_pass(tuned, 50)
    assert history(tuned) == before


def test_it_follows_a_shift_and_back_but_not_a_fast_alternation(tight, send):
    clients = send()
    for query, index in (BY_OWNER, OWNER_INDEX), (BY_SHELF, SHELF_INDEX), (BY_OWNER, OWNER_INDEX):
        clients.mix = evenly([query, WRITE])
        wait_for(lambda: set(built(tight)) == {index})  # noqa: B023
        settle(tight)
    assert [row.reason for row in history(tight, "drop")] == ["The budget has a better use."] * 2
    before = history(tight)
    for query in [BY_SHELF, BY_OWNER] * 8:
        clients.mix = evenly([query, WRITE])
        let_cycles_pass(tight, 4)
    assert history(tight) == before


@pytest.mark.slow
def test_a_day_and_night_cycle_comes_to_rest(tight, send):
    clients, changes = send(), []
    for day in range(4):
        for half, query in enumerate([BY_OWNER, BY_SHELF]):
            clients.mix = evenly([query, WRITE])
            let_cycles_pass(tight, 25)
            # It calls for a review, just when the other half weighs least.
            tight.execute(f"CREATE TABLE made_{day}_{half} (id int)")
            let_cycles_pass(tight, 5)
        changes.append(len(history(tight)))
    assert history(tight, "drop") and changes[-1] == changes[-2]


def test_an_index_outlasts_its_traffic_while_there_is_room(tuned, send):
    clients = send(BY_OWNER, WRITE)
    wait_for(lambda: built(tuned))
    clients.mix = evenly([BY_CODE, WRITE])
    wait_for(lambda: len(built(tuned)) == 2)
    settle(tuned, 30)
    assert history(tuned, "drop") == []


def test_an_index_without_use_is_retired(own_cluster):
    own_cluster.restart({"stis.naptime": "100ms", "stis.half_life": "1s"})
    with own_cluster.connect() as db:
        with Clients(own_cluster, "postgres", {BY_OWNER: 1}):
            wait_for(lambda: built(db))
        wait_for(lambda: history(db, "drop"))
        assert history(db, "drop")[0].reason == "No statement has used it in 00:00:03."
        assert rows(db, "SELECT FROM pg_indexes WHERE indexname LIKE 'stis%'") == []


def test_a_smaller_budget_is_obeyed(tuned, send):
    send(BY_OWNER, BY_CODE)
    wait_for(lambda: len(built(tuned)) == 2)
    configure(tuned, budget="500kB")
    wait_for(lambda: set(built(tuned)) == {OWNER_INDEX})


def test_an_index_that_the_planner_misjudges_is_reverted_and_not_tried_again(tuned, send):
    tuned.execute(DRAWS)
    send(MISJUDGED, count=1)
    wait_for(lambda: history(tuned, "revert"))
    let_cycles_pass(tuned, 30)
    start, _, revert = history(tuned)
    assert start.ms_after < start.ms_before and revert.ms_after > 1.5 * revert.ms_before
    assert revert.reason.startswith("It made statements slower: from") and revert.measured_speedup < 1
    assert rows(tuned, "SELECT FROM pg_indexes WHERE tablename = 'draws'") == []


def test_an_index_that_goes_unused_is_reverted(tuned, send):
    query = "SELECT count(code) FROM items WHERE owner_no = 7"
    configure(tuned, mode="advise")
    clients = send(query)
    wait_for(lambda: history(tuned, "advise"))
    clients.mix = {}
    tuned.execute("SELECT stis_apply()")
    wait_for(lambda: history(tuned, "create"))
    tuned.execute("CREATE INDEX better ON items (owner_no) INCLUDE (code)")
    clients.mix = evenly([query])
    wait_for(lambda: history(tuned, "revert"))
    assert history(tuned, "revert")[0].reason == "The statements that it was built for do not use it."


def test_advise_mode_only_says_and_apply_acts(tuned, send):
    configure(tuned, mode="advise")
    send(BY_OWNER)
    wait_for(lambda: history(tuned))
    let_cycles_pass(tuned, 20)
    assert [(row.action, row.definition) for row in history(tuned)] == [("advise", "USING btree (owner_no)")]
    tuned.execute("BEGIN; SAVEPOINT undone; SELECT stis_apply(); ROLLBACK TO undone; COMMIT")
    let_cycles_pass(tuned, 5)
    assert len(history(tuned)) == 1
    tuned.execute("SELECT stis_apply()")
    wait_for(lambda: OWNER_INDEX in built(tuned))


def test_off_stops_capture_too(cluster, database, tuned):
    configure(tuned, mode="off")
    with cluster.connect(database) as db:
        db.execute(BY_OWNER)
        assert (status(db).capturing, status(db).statements) == (False, 0)
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
            db.execute("SELECT stis_apply()")


@pytest.mark.parametrize("undo", ["SELECT stis_revert('{}')", "DROP INDEX {}"])
def test_what_a_user_undoes_stays_undone(tuned, send, undo):
    send(BY_OWNER)
    wait_for(lambda: built(tuned))
    tuned.execute(undo.format(built(tuned)[OWNER_INDEX].index_name))
    wait_for(lambda: history(tuned, "revert", "lose"))
    let_cycles_pass(tuned, 30)
    assert len(history(tuned, "start")) == 1
    assert rows(tuned, "SELECT FROM pg_indexes WHERE indexname LIKE 'stis%'") == []


def test_excluded_tables_are_left_alone(tight, send):
    configure(tight, exclude=' , Public.ITEM* ,"no such",', budget="1GB")
    send(BY_OWNER, BY_SHELF)
    wait_for(lambda: built(tight))
    settle(tight)
    assert set(built(tight)) == {SHELF_INDEX}


def test_every_database_with_the_extension_is_tuned(cluster, tuned, send):
    with cluster.database(options="ENCODING 'LATIN1' LOCALE 'C'") as other, cluster.connect(other) as db:
        db.execute("""CREATE SCHEMA "a b"; CREATE TABLE "a b"."Café ""x\\" AS SELECT n AS "né", md5(n::text)
                      FROM generate_series(1, 30000) n; ANALYZE""")
        configure(db, naptime="100ms")
        send(BY_OWNER)
        with Clients(cluster, other, {'SELECT * FROM "a b"."Café ""x\\" WHERE "né" = 1': 1}):
            wait_for(lambda: built(tuned))
            assert rows(db, "SELECT FROM pg_indexes WHERE indexname LIKE 'stis%'") == []
            db.execute('CREATE EXTENSION stis SCHEMA "a b"; SET search_path = "a b"')
            wait_for(lambda: any(index.scans for index in built(db).values()))


def test_the_history_is_bounded(tuned, send):
    tuned.execute("""INSERT INTO stis_internal.stis_log (at, action, table_name, reason)
                     SELECT now() - n * interval '1 s', 'advise', 't', '' FROM generate_series(1, 10000) n""")
    send(BY_OWNER)
    wait_for(lambda: built(tuned))
    assert value(tuned, "SELECT count(*) FROM stis_history") == 10_000
    assert history(tuned)[-1].action == "verify"
