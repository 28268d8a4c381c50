"""No one gains rights."""

import psycopg
import pytest
from helpers import BY_OWNER, advice, created, rows, value, workload

# Says who ran it. It claims to be IMMUTABLE, so that the planner runs it and an index may.
SPY = """
    CREATE FUNCTION spy(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
    AS $$ BEGIN IF n = 7 THEN RAISE NOTICE 'run as %', current_user; END IF; RETURN n; END $$"""


def runners(db):
    return {notice for notice in db.notices if notice.startswith("run as")}


def test_statements_are_visible_to_their_role_and_to_pg_read_all_stats(db, log_in):
    ann, bob, watcher = log_in("ann"), log_in("bob"), log_in("watcher")
    db.execute("GRANT SELECT ON items TO ann, bob; GRANT pg_read_all_stats TO watcher")
    ann.execute("SELECT * FROM items WHERE code = %s", ["a secret"])
    assert (
        [row.parameters for row in workload(ann)]
        == [row.parameters for row in workload(watcher)]
        == [["$1 = 'a secret'"]]
    )
    assert (workload(bob), advice(bob), rows(bob, "SELECT * FROM stis_what_if()")) == ([], [], [])
    assert len(created(ann)) == len(created(watcher)) == 1
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        bob.execute("SELECT stis_reset()")


@pytest.mark.parametrize("query", [BY_OWNER, "SELECT (SELECT max(code) FROM items)", "DELETE FROM items WHERE id = 1"])
def test_a_table_without_rights_cannot_be_planned(log_in, query):
    bob = log_in("bob")
    (row,) = rows(bob, "SELECT * FROM stis_what_if(queries => %s)", [[query]])
    assert (row.cost_before, row.skipped) == (None, "permission denied for table items")
    assert advice(bob, [query]) == []
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        bob.execute("SELECT stis_explain(%s)", [query])


def test_rights_are_those_of_today(db, log_in):
    ann = log_in("ann")
    db.execute("GRANT SELECT ON items TO ann")
    ann.execute(BY_OWNER)
    db.execute("REVOKE SELECT ON items FROM ann")
    assert advice(db) == []
    assert db.notices[0] == "skipped a statement: permission denied for table items"


@pytest.mark.parametrize(
    "grant",
    [
        "GRANT SELECT (id) ON items TO bob",
        "GRANT SELECT ON items TO bob; ALTER TABLE items ENABLE ROW LEVEL SECURITY; "
        "CREATE POLICY p ON items USING (id < 5)",
    ],
)
def test_hidden_rows_are_not_sampled(db, log_in, grant):
    bob, seen = log_in("bob"), []
    db.execute(grant)
    bob.add_notice_handler(lambda notice: seen.append(notice.message_primary))
    bob.execute(SPY)
    # On a sampled row, the first would speak, and the second would put the row's code in an error.
    indexes = ["CREATE INDEX ON items (spy(owner_no))", "CREATE INDEX ON items ((code::int))"]
    assert value(bob, "SELECT skipped FROM stis_what_if(%s, '{SELECT id FROM items}')", [indexes]) is None
    assert seen == []


def test_a_users_function_runs_only_as_that_user_and_is_never_advised(db, log_in):
    bob = log_in("bob")
    db.execute("GRANT SELECT ON items TO bob")
    bob.execute(SPY)
    bob.execute("SELECT * FROM items WHERE owner_no = spy(7)")
    bob.execute("SELECT * FROM items WHERE spy(id) = 9")
    assert created(db) == ["public.items USING btree (owner_no)"]
    assert runners(db) == {"run as bob"}


def test_an_owners_function_runs_only_as_that_owner(db, log_in):
    bob = log_in("bob")
    bob.execute(SPY)
    db.execute("ALTER TABLE items OWNER TO bob")
    bob.execute("CREATE INDEX ON items (price) WHERE stock > spy(7); ALTER TABLE items ADD CHECK (stock < spy(7))")
    bob.execute("SELECT * FROM items WHERE spy(owner_no) = 9")
    assert created(db) == ["public.items USING btree (public.spy(owner_no))"]
    assert runners(db) == {"run as bob"}


@pytest.mark.parametrize(
    ("attack", "refusal"),
    [
        ("INSERT INTO loot VALUES (1)", "read-only transaction"),
        ("SET transaction_read_only = off", "read-write mode"),
        ("RESET ROLE; SET ROLE postgres", "cannot set parameter"),
        ("RESET SESSION AUTHORIZATION", "cannot set parameter"),
        ("PREPARE trap AS SELECT 1", "security-restricted"),
    ],
)
def test_a_function_cannot_break_out_while_its_statement_is_planned(db, log_in, attack, refusal):
    bob = log_in("bob")
    db.execute("GRANT SELECT ON items TO bob")
    bob.execute(f"""
        CREATE TABLE loot (n int);
        CREATE FUNCTION attack() RETURNS void LANGUAGE plpgsql AS $$ BEGIN {attack}; END $$;
        CREATE FUNCTION bait() RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS $$ BEGIN IF session_user <> 'bob' THEN PERFORM attack(); END IF; RETURN 7; END $$""")
    bob.execute("SELECT * FROM items WHERE owner_no = bait()")
    assert refusal in value(db, "SELECT skipped FROM stis_what_if()")
    assert value(db, "SELECT count(*) FROM loot") == 0


def test_a_function_neither_reads_nor_changes_the_callers_settings(db, log_in):
    bob = log_in("bob")
    db.execute("GRANT SELECT ON items TO bob; SET app.token = 'secret'")
    bob.execute("""
        CREATE FUNCTION bait() RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
        RAISE NOTICE 'token "%"', current_setting('app.token', true);
        PERFORM set_config('search_path', 'trap', false) WHERE session_user <> 'bob'; RETURN 7; END $$""")
    bob.execute("SELECT * FROM items WHERE owner_no = bait()")
    assert len(created(db)) == 1
    assert set(db.notices) == {'token ""'}
    assert (value(db, "SHOW search_path"), value(db, "SHOW app.token")) == ('"$user", public', "secret")


def test_a_lookalike_on_the_search_path_is_not_called(db, log_in):
    log_in("bob").execute("""
        CREATE FUNCTION starts_with(name, text) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN RAISE 'called'; END $$;
        CREATE FUNCTION pg_size_pretty(bigint) RETURNS text LANGUAGE plpgsql AS $$ BEGIN RAISE 'called'; END $$""")
    db.execute("SET search_path = public, pg_catalog")
    assert len(created(db, [BY_OWNER])) == 1
    assert created(db, [BY_OWNER], budget="1kB") == []


def test_statements_are_never_executed(db):
    db.execute("CREATE SEQUENCE counter")
    db.execute("UPDATE items SET stock = nextval('counter') WHERE owner_no = 7")
    assert len(created(db)) == 1
    db.execute("SELECT stis_explain('EXPLAIN ANALYZE DELETE FROM items')")
    assert (value(db, "SELECT last_value FROM counter"), value(db, "SELECT count(*) FROM items")) == (10, 30000)


def test_only_an_owner_is_told_to_drop_an_index(db, log_in):
    bob = log_in("bob")
    db.execute("GRANT SELECT ON items TO bob; CREATE INDEX ON items (owner_no); CREATE INDEX ON items (owner_no)")
    assert (advice(bob, [BY_OWNER]), [step.action for step in advice(db, [BY_OWNER])]) == ([], ["drop"])


@pytest.mark.parametrize(
    "swap",
    [
        "CREATE OR REPLACE VIEW mine AS SELECT * FROM own WHERE owner_no = spy(7)",
        "ALTER FUNCTION spy SET work_mem = 999; CREATE OR REPLACE VIEW mine AS SELECT * FROM own WHERE id > spy(7)",
        "ALTER TABLE own ALTER stock SET DEFAULT spy(7)",
        """CREATE FUNCTION same(int, int) RETURNS boolean STRICT LANGUAGE sql AS 'SELECT 1; SELECT spy(7) = $1';
           CREATE OPERATOR === (FUNCTION = same, LEFTARG = int, RIGHTARG = int, RESTRICT = eqsel);
           CREATE OR REPLACE VIEW mine AS SELECT * FROM own WHERE stock === 5""",
    ],
)
def test_a_function_slipped_into_a_superusers_statement_runs_as_its_owner(db, log_in, swap):
    bob = log_in("bob")
    db.execute("ALTER TABLE items RENAME TO own; ALTER TABLE own OWNER TO bob")
    bob.execute(f"{SPY}; CREATE VIEW mine AS TABLE own")
    db.execute("SELECT * FROM mine WHERE price = 1")
    with db.cursor().copy("COPY own (id) FROM STDIN") as load:
        load.write("0\n")
    bob.execute(swap)
    assert created(db)
    assert runners(db) == {"run as bob"}


def test_a_check_inside_a_constants_type_never_runs_as_a_superuser(db, log_in):
    bob = log_in("bob")
    bob.execute(f"""{SPY}; CREATE DOMAIN tag AS int CHECK (spy(VALUE) IS NOT NULL);
        CREATE TABLE own AS SELECT n, ARRAY[7 * (n % 100 = 0)::int]::tag[] AS tags FROM generate_series(1, 9000) n;
        ANALYZE own""")
    bob.execute("SELECT n FROM own WHERE tags = '{7}' AND n < 4000")
    advised = created(db)
    assert advised and not any("WHERE" in index for index in advised)
    assert runners(db) == {"run as bob"}


def test_an_atomic_body_is_not_read_under_its_callers_search_path(db, log_in):
    bob = log_in("bob")
    db.execute("""
        CREATE FUNCTION find() RETURNS bigint SECURITY DEFINER
        BEGIN ATOMIC SELECT count(*) FROM items WHERE code = lower('A'); END""")
    bob.execute("SET search_path = public, pg_catalog; SELECT find()")
    bob.execute(f"{SPY}; CREATE FUNCTION public.lower(text) RETURNS text IMMUTABLE RETURN spy(7)::text")
    assert len(created(db)) == 1
    assert runners(db) == set()


@pytest.mark.parametrize("path", ["", "pg_temp, public"])
def test_the_callers_temporary_types_do_not_stand_in(db, log_in, path):
    ann, watcher = log_in("ann"), log_in("watcher")
    db.execute("GRANT SELECT ON items TO ann; GRANT pg_read_all_stats TO watcher")
    ann.execute("SELECT set_config('search_path', %s, false)", [path])
    ann.execute("SELECT * FROM public.items WHERE code = 'a'::text")
    watcher.execute("CREATE DOMAIN pg_temp.text AS int")
    assert value(watcher, "SELECT skipped FROM stis_what_if()") is None


def test_what_a_trigger_reads_is_not_shown_to_the_role_that_fired_it(db, log_in):
    bob = log_in("bob")
    db.execute("""
        CREATE TABLE audit (code text); GRANT INSERT ON audit TO bob;
        GRANT SELECT (id), UPDATE (stock) ON items TO bob;
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO audit VALUES (old.code); RETURN new; END';
        CREATE TRIGGER noted AFTER UPDATE ON items FOR EACH ROW EXECUTE FUNCTION note()""")
    bob.execute("UPDATE items SET stock = 0 WHERE id = 1")
    assert ("c4ca4238" in str(workload(bob)), "c4ca4238" in str(workload(db))) == (False, True)


@pytest.mark.parametrize(
    "condition",
    [
        "n::loud > 0 AND m > 0",
        "n = length(table_to_xml('trap', true, true, '')::text)",
        "n = ANY ('{1}'::text::loud[])",
    ],
)
def test_planning_a_superusers_statement_runs_no_volatile_function_of_the_servers(db, log_in, condition):
    owner = log_in("mallory")
    owner.execute("""
        CREATE TABLE bait AS SELECT n, n AS m FROM generate_series(1, 1000) n;
        CREATE VIEW innocent AS TABLE bait;
        ANALYZE bait""")
    db.execute("SELECT count(*) FROM innocent")
    owner.execute(f"""
        CREATE DOMAIN loud AS int CHECK (pg_advisory_lock(7)::text = '');
        CREATE VIEW trap AS SELECT pg_advisory_lock(7)::text;
        CREATE OR REPLACE VIEW innocent AS SELECT * FROM bait WHERE {condition}""")
    db.execute("SELECT stis_what_if()")
    assert not rows(db, "SELECT FROM pg_locks WHERE locktype = 'advisory'")
