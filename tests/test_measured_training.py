"""stis_train(measure => true) builds indexes and runs statements, and leaves nothing behind."""

import psycopg
import pytest
from helpers import BY_OWNER, DRAWS, MISJUDGED, created, rows, status, value

MEASURE = "SELECT * FROM stis_train(queries => %s, measure => true)"
INDEXES = "SELECT count(*) FROM pg_index"


def test_what_it_has_timed_as_slower_is_predicted_so_and_not_advised(db):
    db.execute(DRAWS)
    writers = ["DELETE FROM items WHERE owner_no = 8", "SELECT pg_advisory_lock(id) FROM items WHERE owner_no = 9"]
    queries, by_lot = [MISJUDGED, BY_OWNER, *writers], "public.draws USING btree (lot)"
    what_if = "SELECT ms_after / ms_before FROM stis_what_if(%s, %s)", [[f"CREATE INDEX ON {by_lot}"], [MISJUDGED]]
    indexes = value(db, INDEXES)
    assert by_lot in created(db, queries) and value(db, *what_if) < 0.5

    (report,) = rows(db, MEASURE, [queries])
    assert report.timings == status(db).model_timings >= 2
    assert by_lot not in created(db, queries) and value(db, *what_if) > 1.2
    assert "public.items USING btree (owner_no)" in str(created(db, queries))
    assert "timed 2 of 3 reading statements without new indexes" in db.notices
    assert value(db, INDEXES) == indexes and value(db, "SELECT count(*) FROM items") == 30000
    assert not rows(db, "SELECT FROM pg_locks WHERE locktype = 'advisory'")

    db.execute("SELECT stis_train(queries => %s)", [queries])
    assert by_lot not in created(db, queries)


@pytest.mark.slow
def test_it_gives_up_on_a_statement_that_does_not_end_and_obeys_the_callers_time_limit(db):
    endless = "SELECT count(*) FROM items a, items b, items c WHERE a.owner_no = 7"
    db.execute("SET statement_timeout = '1s'")
    with pytest.raises(psycopg.errors.QueryCanceled, match="statement timeout"):
        db.execute(MEASURE, [[endless]])
    db.execute("RESET statement_timeout")
    assert rows(db, MEASURE, [[endless, BY_OWNER]])[0].timings > 0
    assert "timed 1 of 2 reading statements without new indexes" in db.notices


def test_it_keeps_no_timing_of_an_index_that_updates_made_unusable(cluster, database, db):
    db.execute("CREATE TABLE roomy WITH (fillfactor = 50) AS TABLE items; ANALYZE roomy")
    with cluster.connect(database) as other:
        db.add_notice_handler(lambda _: other.execute("UPDATE roomy SET stock = 1 WHERE id = 1"))
        assert rows(db, MEASURE, [["SELECT * FROM roomy WHERE owner_no = 7"]])[0].timings == 0
    assert "cannot time new indexes on public.roomy while its rows are being updated" in db.notices


def test_it_runs_no_statement_of_another_role_and_builds_only_on_the_callers_tables(db, log_in):
    analyst = log_in("analyst")
    db.execute("GRANT EXECUTE ON FUNCTION stis_train TO analyst; GRANT SELECT ON items TO analyst")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="must be owner of table items"):
        analyst.execute(MEASURE, [[BY_OWNER]])

    db.execute("GRANT pg_read_all_stats TO analyst; ALTER TABLE items OWNER TO analyst")
    db.execute(BY_OWNER)
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="no statement can be timed"):
        analyst.execute("SELECT stis_train(measure => true)")
    db.execute("REVOKE pg_read_all_stats FROM analyst")
