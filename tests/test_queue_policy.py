"""The queue's policy: in the simulator, and trained on a channel."""

import pytest
from helpers import TRANSFERS, backlog, rows, take
from psycopg import errors

from bench.queue import margins, simulate


def test_in_the_simulator_it_beats_a_feedback_queue_and_nears_the_best_rule():
    for orders in simulate(seed=11).values():
        mean, _, weighted, _ = margins(orders).values()
        assert mean < 0.78 and weighted < 1.05
        assert orders["learned policy"][1] < orders["untrained policy"][1]


def test_training_finds_that_size_does_not_matter_on_a_link_and_a_corrupt_model_is_ignored(db):
    db.execute(TRANSFERS.format(bursts=10))
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="200 deliveries"):
        db.execute("SELECT stis_train_channel('uplink')")
    db.execute(TRANSFERS.format(bursts=40))
    untrained = backlog(db, "in_force")[0]
    (report,) = rows(db, "SELECT * FROM stis_train_channel('uplink')")
    assert (report.deliveries, report.best_rule) == (1000, "by level")
    assert report.policy_wait < 1.1 * report.rule_wait and report.in_force != untrained
    assert set(backlog(db, "in_force")) == {report.in_force}
    send = "SELECT stis_send('uplink', repeat('x', 50000)::bytea, '2', 'requested'), stis_send('uplink', 'x', '2')"
    db.execute(send)
    assert [item.level for item in take(db, 2)] == [2, 5]
    db.execute("UPDATE stis_channel.uplink SET payload = substr(payload, 2), id = id - 10000 WHERE shelf = 1")
    db.execute("SELECT pg_sleep(0.5)")
    db.execute(send)
    assert [item.level for item in take(db, 2)] == [5, 2]
