"""The worker trains the model by itself."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import (
    BY_OWNER,
    TRANSFERS,
    backlog,
    built,
    configure,
    created,
    history,
    rows,
    status,
    value,
    wait_for,
)

from harness.cluster import child_processes

TRAINER = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'stis trainer'"
# Training has the lowest priority, beside clients that never rest.
PATIENCE = 240


def wait_for_round(connection, number):
    """Returns the background worker and the process that runs Burn."""
    wait_for(lambda: f"round {number} of" in (status(connection).training or ""), PATIENCE)
    worker = value(connection, TRAINER)
    return worker, child_processes(worker)[0]


def test_it_learns_from_watched_times_through_kills_that_disturb_no_client(tuned, send):
    clients = send(BY_OWNER)
    _, burn = wait_for_round(tuned, 11)
    assert "2147483648" in Path(f"/proc/{burn}/limits").read_text()
    os.kill(burn, signal.SIGKILL)
    worker, _ = wait_for_round(tuned, 13)
    tuned.execute("SELECT pg_terminate_backend(%s, 10000)", [worker])
    wait_for(lambda: rows(tuned, TRAINER))
    assert "the policy" in status(tuned).training

    clients.mix = {}
    wait_for(lambda: status(tuned).model_trained_at, PATIENCE)
    assert (status(tuned).model_timings, status(tuned).training) == (1, None)
    assert [row.action for row in history(tuned)] == ["start", "create", "verify"] and built(tuned)


@pytest.mark.slow
def test_its_model_does_not_hide_the_indexes_that_it_may_not_build_itself(tuned, send):
    by_code = "SELECT * FROM items WHERE code > 'fff'"
    configure(tuned, mode="advise")
    send(BY_OWNER, by_code, count=1)
    wait_for(lambda: status(tuned).model_trained_at, PATIENCE)
    assert "code" not in str(history(tuned)) and "public.items USING btree (code)" in created(tuned)


@pytest.mark.slow
def test_a_corrupt_model_is_set_aside_and_trained_again(tuned, send):
    configure(tuned, mode="advise")
    tuned.execute("SELECT stis_train(queries => %s)", [[BY_OWNER]])
    send(BY_OWNER, count=1)
    wait_for(lambda: history(tuned))
    tuned.execute("UPDATE stis_internal.stis_models SET model = substr(model, 1, 5000)")
    wait_for(lambda: value(tuned, "SELECT count(*) FROM stis_internal.stis_models") == 2, PATIENCE)
    assert rows(tuned, "SELECT FROM stis_recommend(method => 'ddpg')")


def test_training_ends_when_the_worker_is_turned_off(tuned, send):
    send(BY_OWNER)
    wait_for_round(tuned, 11)
    configure(tuned, mode="off")
    wait_for(lambda: not rows(tuned, TRAINER))
    assert (status(tuned).training, status(tuned).model_trained_at) == (None, None)
    assert not value(tuned, "SELECT count(*) FROM pg_ls_dir('pg_stat') name WHERE name ~ 'job|checkpoint'")


def test_the_index_model_does_not_wait_behind_other_training(tuned, send):
    tuned.execute(TRANSFERS.format(bursts=51))
    wait_for(lambda: [child for row in rows(tuned, TRAINER) for child in child_processes(row.pid)])
    (endless,) = child_processes(value(tuned, TRAINER))
    wait_for(lambda: len(os.listdir(f"/proc/{endless}/task")) > 1)
    os.kill(endless, signal.SIGSTOP)
    try:
        clients = send(BY_OWNER, count=1)
        wait_for_round(tuned, 11)
    finally:
        # As a rule its worker has ended it by now.
        with suppress(ProcessLookupError):
            os.kill(endless, signal.SIGCONT)
    clients.mix = {}
    wait_for(lambda: backlog(tuned, "in_force")[0] != "weighted shortest first", PATIENCE)
