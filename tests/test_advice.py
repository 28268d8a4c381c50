import psycopg
import pytest
from helpers import BY_OWNER, ITEMS, advice, created, explain, rows, value, wait_for

ON_OWNER = ["public.items USING btree (owner_no)"]


def follow(db, steps):
    for step in steps:
        db.execute(step.ddl)


def test_a_statement_that_cannot_be_planned_spoils_nothing(db):
    db.execute("CREATE TABLE gone (n int); CREATE TEMP TABLE scratch (n int)")
    db.execute(f"SELECT * FROM gone; SELECT * FROM scratch; {BY_OWNER}; DROP TABLE gone")
    assert created(db) == ON_OWNER
    reasons = ["it uses a temporary table", 'relation "gone" does not exist']
    assert sorted(db.notices) == [f"skipped a statement: {reason}" for reason in reasons]


def test_without_traffic_it_says_so(db):
    assert (advice(db), db.notices) == ([], ["no index to create: there is no traffic yet"])


def test_the_budget_covers_earlier_advice(db):
    queries = [BY_OWNER, "SELECT * FROM items WHERE price = 7"]
    both = advice(db, queries)
    budget = str(sum(step.size_bytes for step in both) - 50_000)
    first = advice(db, queries, budget=budget)
    assert (len(both), len(first)) == (2, 1)
    follow(db, first)
    assert advice(db, queries, budget=budget) == []
    assert "fits the budget" in db.notices[-1]


def test_calls_decide_who_gets_a_tight_budget(db):
    db.execute("CREATE TABLE twin AS TABLE items; ANALYZE twin")
    queries = [BY_OWNER, BY_OWNER.replace("items", "twin")]
    assert created(db, queries, [100, 1], "400kB") == ON_OWNER
    assert created(db, queries, [1, 100], "400kB") == ["public.twin USING btree (owner_no)"]


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        ("INSERT INTO items (id) VALUES (0)", []),
        ("UPDATE items SET owner_no = 1 WHERE id = 1", []),
        ("UPDATE items SET stock = 1 WHERE id = 1", ON_OWNER),
    ],
)
def test_heavy_writes_outweigh_a_rare_read_unless_they_stay_hot(db, write, expected):
    assert created(db, [BY_OWNER, write], [1, 10]) == ON_OWNER
    assert created(db, [BY_OWNER, write], [1, 100_000]) == expected


def test_a_bulk_load_counts_as_writes(db):
    db.execute(BY_OWNER)
    with db.cursor().copy("COPY items (id) FROM STDIN") as load:
        load.write("".join(f"{-n}\n" for n in range(100_000)))
    assert created(db) == []


def test_writes_to_a_partition_count_against_its_parents_index(db):
    db.execute(
        "CREATE TABLE parent (LIKE items) PARTITION BY RANGE (id); ALTER TABLE parent ATTACH PARTITION items DEFAULT"
    )
    queries = [BY_OWNER.replace("items", "parent"), "INSERT INTO items (id) VALUES (0)"]
    assert (len(created(db, queries, [1, 1])), len(created(db, queries, [1, 100_000]))) == (2, 0)


def test_indexes_that_help_only_together(db):
    indexes = created(db, ["SELECT * FROM items WHERE owner_no = 7 OR price = 7"])
    assert sorted(indexes) == [*ON_OWNER, "public.items USING btree (price)"]


def test_one_index_serves_its_prefixes(db):
    queries = [BY_OWNER, "SELECT * FROM items WHERE stock = 5 AND owner_no < 2000 ORDER BY owner_no, price LIMIT 3"]
    assert len([index for index in created(db, queries) if "(owner_no" in index]) == 1


def test_predicates_hold_categories_but_no_private_or_changing_value(db):
    held = "SELECT * FROM items WHERE state = 'held' ORDER BY price LIMIT 5"
    assert created(db, [held], budget="100kB") == ["public.items USING btree (price) WHERE (state = 'held'::text)"]
    private = ["code = 'c4ca4238a0b923820dcc509a6f75849b'", "owner_no = 1234", "price > 971.35"]
    assert "WHERE" not in str(created(db, [f"SELECT * FROM items WHERE {it} ORDER BY stock LIMIT 5" for it in private]))
    db.execute("SELECT stis_reset()")
    for bound in 950, 960, 970:
        db.execute(f"SELECT * FROM items WHERE price > {bound}")
    assert created(db) == ["public.items USING btree (price)"]


def test_a_rare_value_among_common_ones_gets_its_index(db):
    for state in "sold", "sold", "held", "sold":
        db.execute("SELECT * FROM items WHERE state = %s", [state])
    assert created(db) == ["public.items USING btree (state)"]


def test_brin_only_where_the_rows_really_lie_in_order(db):
    db.execute("""
        CREATE TABLE tidy AS SELECT n AS seen, md5(n::text) FROM generate_series(1, 300000) n;
        CREATE TABLE strays AS
        SELECT CASE WHEN seen % 400 = 0 THEN seen * 7919::int8 % 300000 ELSE seen END AS seen, md5 FROM tidy;
        ANALYZE tidy, strays""")
    query = "SELECT max(md5) FROM {} WHERE seen BETWEEN 100000 AND 105000"
    assert "brin" in created(db, [query.format("tidy")], budget="1MB")[0]
    assert created(db, [query.format("strays")], budget="1MB") == []


def test_an_expression_that_fails_on_one_row_is_not_advised(db):
    db.execute("""
        CREATE TABLE notes AS SELECT n AS id, CASE WHEN n = 123457 THEN 'x' ELSE n::text END AS ref
        FROM generate_series(1, 400000) n;
        ANALYZE notes""")
    query = "SELECT * FROM notes WHERE ref::int = 5"
    assert created(db, [query]) == []
    db.execute("DELETE FROM notes WHERE ref = 'x'")
    assert "Risk: a write fails if" in advice(db, [query])[0].reason


@pytest.mark.parametrize(
    ("extension", "query"),
    [
        ("pg_trgm", "SELECT * FROM items WHERE code ILIKE '%abcd%'"),
        (
            "btree_gist",
            "SELECT * FROM visits WHERE span && int4range(1, 2000) AND seen BETWEEN '2024-01-02' AND '2024-01-05'",
        ),
    ],
)
def test_a_missing_extension_is_named(db, extension, query):
    db.execute("""
        CREATE TABLE visits AS
        SELECT int4range(n % 10007, n % 10007 + 9) AS span, date '2024-01-01' + n * 7919 % 60 AS seen
        FROM generate_series(1, 100000) n; ANALYZE visits""")
    advice(db, [query])
    assert f"the extension {extension} would allow a better index" in db.notices
    db.execute(f"CREATE EXTENSION {extension}")
    db.notices.clear()
    assert created(db, [query])
    assert db.notices == []


def test_inheritance_children_and_materialized_views(db):
    db.execute("CREATE TABLE old_items () INHERITS (items); INSERT INTO old_items SELECT * FROM items")
    db.execute("CREATE MATERIALIZED VIEW summary AS SELECT * FROM ONLY items; ANALYZE")
    queries = [BY_OWNER, BY_OWNER.replace("items", "summary")]
    steps = advice(db, queries)
    assert sorted(step.table_name for step in steps) == ["public.items", "public.old_items", "public.summary"]
    follow(db, steps)
    assert "Seq Scan" not in "".join(explain(db, query) for query in queries)


def test_a_partitioned_parent_only_adopts(db):
    db.execute("""
        CREATE TABLE parent (LIKE items) PARTITION BY LIST (stock);
        CREATE TABLE middle PARTITION OF parent FOR VALUES IN (0, 1) PARTITION BY LIST (stock);
        CREATE TABLE a PARTITION OF middle FOR VALUES IN (0); CREATE TABLE b PARTITION OF middle FOR VALUES IN (1);
        CREATE TABLE empty PARTITION OF parent DEFAULT;
        INSERT INTO parent SELECT id, owner_no, price, state, code, id % 2 FROM items;
        CREATE INDEX ON a (owner_no); ANALYZE parent""")
    *leaves, parent = advice(db, ["SELECT * FROM parent WHERE owner_no = 7"])
    assert [step.table_name for step in leaves] == ["public.b", "public.empty"]
    follow(db, leaves)
    count = "SELECT count(*) FROM pg_class WHERE relkind = 'i'"
    built = value(db, count)
    follow(db, [parent])
    assert value(db, count) == built


def test_needless_indexes_are_dropped_and_needed_ones_are_not(db):
    db.execute("""
        CREATE INDEX wide ON items (owner_no, stock); CREATE INDEX prefix ON items (owner_no);
        CREATE INDEX twin ON items (owner_no DESC, stock DESC); CREATE INDEX like_key ON items (id);
        CREATE INDEX other_order ON items (owner_no, stock DESC);
        CREATE INDEX partial ON items (owner_no) WHERE stock > 9;
        CREATE UNIQUE INDEX enforcing ON items (id); CREATE INDEX clustering ON items (id);
        ALTER TABLE items CLUSTER ON clustering""")
    with pytest.raises(psycopg.errors.UniqueViolation):
        db.execute("CREATE UNIQUE INDEX CONCURRENTLY failed ON items (stock)")
    steps = advice(db, [BY_OWNER])
    dropped = {step.ddl.removeprefix("DROP INDEX CONCURRENTLY public.").rstrip(";") for step in steps}
    assert dropped == {"failed", "prefix", "twin", "like_key"}
    follow(db, steps)
    assert advice(db, [BY_OWNER]) == []


def test_a_prefix_stays_if_a_statement_would_miss_it(db):
    db.execute("CREATE INDEX ON items (owner_no, code, state); CREATE INDEX ON items (owner_no)")
    assert advice(db, ["SELECT count(*) FROM items WHERE owner_no < 2000"]) == []


def test_an_unused_index_is_dropped_only_after_long_enough(own_cluster):
    with own_cluster.connect() as db:
        db.execute("CREATE INDEX idle ON items (price); CREATE INDEX used ON items (owner_no)")
        db.execute(BY_OWNER)
        assert advice(db) == []
    own_cluster.restart({"stis.half_life": "1s"})
    with own_cluster.connect() as db:
        wait_for(lambda: advice(db))
        assert [step.ddl for step in advice(db)] == ["DROP INDEX CONCURRENTLY public.idle;"]


def test_the_same_input_gives_the_same_answer_however_it_is_typed(db):
    clean = [BY_OWNER, "SELECT * FROM items ORDER BY price LIMIT 5"]
    untidy = [None, "", " \r\n", "-- nothing", f"\ufeff/* a */ {clean[0].upper()};;\r\n{clean[1].lower()} -- b;\r\n"]
    assert advice(db, clean) == advice(db, clean)
    assert created(db, untidy) == created(db, clean)
    assert db.notices == []


def test_a_time_limit_returns_what_was_found(db):
    queries = [f"SELECT * FROM items WHERE owner_no = {n}" for n in range(20_000)]
    db.execute("SELECT * FROM stis_recommend(queries => %s, time_limit => '1 ms')", [queries])
    assert db.notices == ["time_limit ran out; this is the best advice found so far"]
    assert value(db, "SELECT count(*) FROM stis_recommend(queries => %s, time_limit => '1 h')", [queries[:5]]) == 1


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_other_encodings(cluster, encoding):
    with cluster.database(options=f"ENCODING '{encoding}' LOCALE 'C'") as name:
        script = f"""SET client_encoding = 'UTF8'; CREATE EXTENSION stis; {ITEMS};
            ALTER TABLE items RENAME owner_no TO "Größe"; ANALYZE; SELECT stis_reset() \\g /dev/null
            SELECT * FROM items WHERE "Größe" = 7 \\g /dev/null
            SELECT ddl FROM stis_recommend() \\gexec
            SELECT indexdef FROM pg_indexes WHERE indexname LIKE 'stis%';"""
        assert (
            cluster.psql(name, script) == 'CREATE INDEX "stis_items_Größe_idx" ON public.items USING btree ("Größe")\n'
        )


def test_without_preloading(own_cluster):
    own_cluster.restart({"shared_preload_libraries": ""})
    with own_cluster.connect() as db:
        assert created(db, [BY_OWNER]) == ON_OWNER
        assert value(db, "SELECT capturing FROM stis_status") is False
        for query in "SELECT * FROM stis_recommend()", "SELECT * FROM stis_workload", "SELECT stis_reset()":
            with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState) as caught:
                db.execute(query)
            assert "shared_preload_libraries" in caught.value.diag.message_hint


def test_without_preloading_pg_stat_statements_stands_in(own_cluster):
    own_cluster.restart({"shared_preload_libraries": "pg_stat_statements"})
    with own_cluster.connect() as db:
        db.execute("CREATE EXTENSION pg_stat_statements; SELECT pg_stat_statements_reset()")
        db.execute("""
            SELECT 1, 'a', extract(year FROM date '2024-01-01'), * FROM items
            WHERE owner_no = 7 AND now() > timestamp '2024-01-01' - interval '1 day' AND price > 2 * 3 LIMIT 100""")
        assert [row.skipped for row in rows(db, "SELECT * FROM stis_what_if() WHERE query LIKE '%items%'")] == [None]
        assert created(db)[0].startswith("public.items USING btree (owner_no")


def test_bounded_columns_that_overflow_together_are_a_named_risk(db):
    columns = ", ".join(f"md5((n % {m})::text)::varchar(255) AS c{m}" for m in (11, 13, 17, 19))
    db.execute(f"CREATE TABLE wide AS SELECT {columns} FROM generate_series(1, 60000) n")
    db.execute("VACUUM ANALYZE wide")
    (step,) = advice(db, ["SELECT c19 FROM wide WHERE c11 = $1 AND c13 = $2 AND c17 = $3"])
    assert step.ddl.endswith("(c17, c13, c11);")
    assert "Risk" in step.reason


def test_an_index_that_a_parent_adopts_is_not_dropped(db):
    db.execute("""
        CREATE TABLE parent (LIKE items) PARTITION BY HASH (id);
        CREATE TABLE a PARTITION OF parent FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE b PARTITION OF parent FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO parent TABLE items;
        CREATE INDEX ON a (owner_no, id); CREATE INDEX ON a (owner_no); ANALYZE parent""")
    steps = advice(db, ["SELECT * FROM parent WHERE owner_no = 7"])
    assert [(step.action, step.table_name) for step in steps] == [("create", "public.b"), ("create", "public.parent")]
    follow(db, steps)


def test_a_join_that_the_planner_removes_is_passed_over(db):
    query = """SELECT a.code, top.price FROM items a LEFT JOIN items unused ON unused.id = a.stock,
               (SELECT price FROM items WHERE id < 9 OFFSET 0) top WHERE a.owner_no = 7"""
    assert created(db, [query]) == ["public.items USING btree (owner_no)"]
