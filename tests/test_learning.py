"""Training, the trainer's process, and advice from the policy."""

import os
import signal
from pathlib import Path

import psycopg
import pytest
from helpers import BY_OWNER, ITEMS, rows, status, value, wait_for

from harness.cluster import child_processes

QUERIES = [BY_OWNER, "SELECT * FROM items WHERE code = 'a'", "SELECT * FROM items ORDER BY price DESC LIMIT 3"]
QUERIES += ["SELECT id FROM items WHERE owner_no IN (1, 2) AND price > 900 AND code < '1' ORDER BY price"]
TRAIN = "SELECT * FROM stis_train(queries => %s)"
ADVICE = "SELECT ddl, size_bytes, time_saved FROM stis_recommend(%s, %s, method => %s)"


def trainers(connection):
    return child_processes(connection.info.backend_pid)


@pytest.fixture(scope="module")
def template(cluster):
    with cluster.database() as name:
        with cluster.connect(name) as db:
            cluster.psql(name, f"CREATE EXTENSION stis; {ITEMS}; VACUUM ANALYZE items")
            db.execute("SELECT setseed(0.5)")
            (report,) = rows(db, TRAIN, [QUERIES])
            assert report.held_out > 0 and report.cost_error < 0.2
        yield name


@pytest.fixture
def trained(cluster, template):
    with cluster.database(template) as name, cluster.connect(name) as db:
        yield db


def advise(db, method, budget="10MB"):
    return rows(db, ADVICE, [budget, QUERIES, method])


def saved(steps):
    return sum(step.time_saved for step in steps)


def test_before_training_auto_is_the_search_and_ddpg_says_what_to_do(db):
    assert advise(db, "auto") == advise(db, "search") != []
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState) as fault:
        advise(db, "ddpg")
    assert "stis_train()" in fault.value.diag.message_hint
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="nothing to learn"):
        db.execute(TRAIN, [["TABLE items"]])


@pytest.mark.parametrize("kilobytes", [400, 10_000])
def test_the_policy_fits_the_budget_and_auto_is_no_worse_than_the_search(trained, kilobytes):
    policy, search, both = (advise(trained, method, f"{kilobytes}kB") for method in ("ddpg", "search", "auto"))
    assert sum(step.size_bytes for step in policy) <= kilobytes * 1024
    assert saved(policy) > 0.8 * saved(search) and saved(both) >= saved(search) - 1e-6


def test_on_a_new_mix_auto_asks_the_planner_only_about_its_answer_and_about_strangers(trained):
    stranger = "SELECT * FROM items WHERE stock = 99"
    # The planner folds this call each time that it plans a statement.
    trained.execute(
        "CREATE FUNCTION planned() RETURNS bool IMMUTABLE LANGUAGE plpgsql"
        " AS 'BEGIN RAISE INFO $$x$$; RETURN true; END'"
    )
    plans = []
    trained.add_notice_handler(lambda notice: plans.append(notice.severity_nonlocalized))

    def ask(queries, calls, method):
        plans.clear()
        counted = [it.replace("FROM items", "FROM (SELECT * FROM items WHERE planned()) items") for it in queries]
        steps = rows(trained, "SELECT * FROM stis_recommend('1500kB', %s, %s, %s)", [counted, calls, method])
        # Each statement is planned once to read its shape.
        return steps, plans.count("INFO") - len(queries)

    for queries, calls in [(QUERIES[1:], [1, 50, 900]), ([*QUERIES, stranger], [7, 1, 1, 300, 5])]:
        (auto, auto_plans), (search, search_plans) = (ask(queries, calls, method) for method in ("auto", "search"))
        assert 1 - saved(auto) <= 1.03 * (1 - saved(search))
        assert 0 < auto_plans <= (search_plans / 2 if stranger in queries else 2 * len(queries))
        assert any("(stock)" in step.ddl for step in auto) == (stranger in queries)


def test_a_model_outlives_new_columns_and_a_dump(cluster, trained):
    trained.execute("ALTER TABLE items DROP stock, ADD colour text")
    with cluster.database() as copy, cluster.connect(copy) as restored:
        cluster.psql(copy, cluster.client("pg_dump", trained.info.dbname) + "VACUUM ANALYZE")
        assert status(restored).model_trained_at == status(trained).model_trained_at
        assert status(restored).device.startswith("cpu") and len(advise(restored, "ddpg")) >= 3


def test_a_corrupt_model_is_passed_over_and_set_aside(trained):
    trained.execute("UPDATE stis_internal.stis_models SET model = set_byte(model, 999, get_byte(model, 999) # 1)")
    assert advise(trained, "auto") == advise(trained, "search")
    trained.execute(TRAIN, [QUERIES])
    assert value(trained, "SELECT array_agg(kind ORDER BY kind) FROM stis_internal.stis_models") == [
        "index",
        "unreadable index",
    ]
    assert advise(trained, "ddpg")


def test_killing_the_trainer_disturbs_no_one_and_training_resumes(cluster, database, db):
    def kill_in_round_three(notice):
        if "round 3 of" in notice.message_primary:
            (trainer,) = trainers(db)
            assert os.getpriority(os.PRIO_PROCESS, trainer) == 19
            os.kill(trainer, signal.SIGKILL)

    db.add_notice_handler(kill_in_round_three)
    with cluster.connect(database) as bystander:
        db.execute(TRAIN, [QUERIES])
        assert status(bystander).model_trained_at
    assert any("SIGKILL" in notice for notice in db.notices)
    assert [int(notice.split()[-3]) for notice in db.notices if "round" in notice] == list(range(1, 21))


@pytest.mark.parametrize("ending", ["cancel", "terminate"])
def test_the_trainer_ends_with_its_statement(cluster, database, db, ending):
    started = []
    with cluster.connect(database) as other:

        def end_it(notice):
            if "round 1 of" in notice.message_primary:
                started.extend(trainers(db))
                other.execute(f"SELECT pg_{ending}_backend(%s)", [db.info.backend_pid])

        db.add_notice_handler(end_it)
        with pytest.raises(psycopg.OperationalError):
            db.execute(TRAIN, [QUERIES])
        command = Path(f"/proc/{started[0]}/cmdline")
        wait_for(lambda: not command.exists() or not command.read_text())
        assert status(other).model_trained_at is None


def test_only_those_who_were_granted_it_train(log_in):
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        log_in("stranger").execute("SELECT stis_train()")
