"""Predicted times follow the rows that are really there, and counting those rows takes no liberties."""

import pytest
from helpers import created, rows

SALES = """
    CREATE TABLE shops AS SELECT n AS id, n <= 5 AS is_large FROM generate_series(1, 1000) n;
    CREATE TABLE sales AS
    SELECT n AS id, CASE WHEN n % 10 > 0 THEN 1 + n % 5 ELSE 1 + n * 7 % 997 END AS shop,
           abs(hashint4(n)) % 40 AS town, abs(hashint4(n)) % 40 AS zip, abs(hashint4(-n)) % 40 AS aisle,
           (ARRAY['air', 'rail', 'road', 'sea', 'post'])[1 + abs(hashint4(n + 1)) % 5] AS route, md5(n::text) AS note
    FROM generate_series(1, 200000) n;
    ANALYZE shops, sales"""
TWINS = "SELECT max(note) FROM sales WHERE town = 7 AND zip = 7"
STRANGERS = "SELECT max(note) FROM sales WHERE town = 7 AND aisle = 7"
BY_BOTH = ["CREATE INDEX ON sales (town, zip)", "CREATE INDEX ON sales (town, aisle)"]


@pytest.fixture
def sales(db):
    db.execute(SALES)
    return db


def times_after(connection, indexes, queries):
    return [ms for (ms,) in rows(connection, "SELECT ms_after FROM stis_what_if(%s, %s)", [indexes, queries])]


def test_columns_that_go_together_take_longer_than_the_planner_thinks(sales):
    twins, strangers = times_after(sales, BY_BOTH, [TWINS, STRANGERS])
    assert twins > 5 * strangers


def test_a_join_to_the_few_rows_that_most_others_refer_to_gets_no_index(sales):
    join = "SELECT max(note) FROM sales JOIN shops ON shops.id = shop WHERE"
    assert created(sales, [f"{join} is_large"]) == []
    assert created(sales, [f"{join} shops.id BETWEEN 500 AND 504"]) == ["public.sales USING btree (shop)"]


def test_rows_that_a_role_may_not_read_do_not_show_in_its_times(sales, log_in):
    clerk = log_in("clerk")
    sales.execute("""
        GRANT SELECT ON sales TO clerk;
        ALTER TABLE sales ENABLE ROW LEVEL SECURITY;
        CREATE POLICY positive ON sales USING (id > 0)""")
    twins, strangers = times_after(clerk, BY_BOTH, [TWINS, STRANGERS])
    assert twins < 2 * strangers


def test_counting_runs_no_function_of_a_user_and_survives_a_row_that_raises(sales, log_in):
    clerk = log_in("clerk")
    sales.execute("GRANT SELECT ON sales TO clerk")
    clerk.execute("""
        CREATE FUNCTION loud(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN RAISE NOTICE ''called''; RETURN true; END'""")
    notices = []
    clerk.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    queries = [f"{TWINS} AND loud(id)", f"{TWINS} AND 1 / (town - zip) > 0"]
    assert all(ms > 0 for ms in times_after(clerk, BY_BOTH, queries)) and notices == []


def test_a_constant_goes_into_a_predicate_only_once_it_recurs(sales):
    query = "SELECT note FROM sales WHERE route = 'sea' ORDER BY id LIMIT 5"
    assert "WHERE" not in str(created(sales, [query], calls=[1000]))
    sales.execute("SELECT stis_reset()")
    for _ in range(4):
        sales.execute(query)
    assert created(sales) == ["public.sales USING btree (id) WHERE (route = 'sea'::text)"]


def test_a_subquery_counts_for_each_row_where_it_is_the_key_of_a_join(sales):
    first = "SELECT min(id) FROM sales WHERE shop = shops.id"
    scan, join = times_after(sales, None, [TWINS, f"SELECT note FROM shops JOIN sales ON sales.id = ({first})"])
    assert join > 100 * scan
