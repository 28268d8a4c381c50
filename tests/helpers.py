import time

from psycopg.rows import namedtuple_row

ITEMS = """
    CREATE TABLE items (id int PRIMARY KEY, owner_no int, price numeric(8, 2), state text, code text, stock int);
    INSERT INTO items
    SELECT n, n * 7919 % 3001, n % 977, CASE WHEN n % 200 = 0 THEN 'held' ELSE 'sold' END, md5(n::text), 5
    FROM generate_series(1, 30000) n"""
# conda-forge's 16 has no ICU.
ICU_STAND_IN = """CREATE COLLATION IF NOT EXISTS pg_catalog."und-x-icu" (locale = 'C.UTF-8')"""
BY_OWNER = "SELECT * FROM items WHERE owner_no = 7"
BY_PRICE = "SELECT * FROM items WHERE price = 7"
DRAWS = """
    CREATE TABLE draws AS SELECT random() AS lot, n AS a, n AS b, md5(n::text) FROM generate_series(1, 150000) n;
    ANALYZE draws"""
# The planner expects a third of the rows to pass, and so an early end. None does.
MISJUDGED = "SELECT * FROM draws WHERE a < b ORDER BY lot LIMIT 1"
READINGS = """
    CREATE EXTENSION postgis; CREATE TYPE mood AS ENUM ('calm', 'busy', 'wild'); SELECT setseed(0.3);
    CREATE TABLE readings AS
    SELECT n AS id, chr(97 + (3.4 * x * x)::int) AS site, y < 0.7 AS is_ok, (enum_range(NULL::mood))[1 + n % 3] AS mood,
           CASE WHEN n % 11 > 0 THEN exp(9 * x * y) END AS level, (30 * x + 40 * (n % 2) * y)::numeric(8, 2) AS price,
           '2024-01-01 00:00+00'::timestamptz + 20 * x * interval '1 day' AS taken_at, point(x, y) AS spot,
           ST_Point(10 + x * y, 50 + y, 4326) AS place
    FROM (SELECT n, random() AS x, random() AS y FROM generate_series(1, {rows}) n) drawn"""
TRAIN_READINGS = "SELECT stis_approx_train('readings', '{is_ok, mood, level, price, taken_at, spot, place}', '{site}')"


def approx(connection, query, confidence=0.95):
    return rows(connection, "SELECT * FROM stis_approx(%s, %s)", [query, confidence])


def rows(connection, query, parameters=None):
    return connection.cursor(row_factory=namedtuple_row).execute(query, parameters).fetchall()


def value(connection, query, parameters=None):
    return connection.execute(query, parameters).fetchone()[0]


def workload(connection):
    return rows(connection, "SELECT * FROM stis_workload ORDER BY query")


def advice(connection, queries=None, calls=None, budget=None):
    return rows(connection, "SELECT * FROM stis_recommend(%s, %s, %s::float8[])", [budget, queries, calls])


def created(connection, *arguments, **options):
    """What follows ON in each CREATE INDEX of the advice."""
    steps = advice(connection, *arguments, **options)
    return [step.ddl.split(" ON ")[1].rstrip(";") for step in steps if step.action == "create"]


def explain(connection, query):
    return "\n".join(line for (line,) in connection.execute(f"EXPLAIN {query}"))


def attempts(seconds):
    """Yields until the time is up, and then fails the test."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
    raise TimeoutError


def wait_for(condition, seconds=45):
    for _ in attempts(seconds):
        if condition():
            return
        time.sleep(0.05)


def evenly(statements):
    return dict.fromkeys(statements, 1)


def configure(connection, **settings):
    """Sets stis's settings for the connection's database."""
    for name, setting in settings.items():
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET \"stis.{name}\" =  '{setting}'")


def history(connection, *actions):
    found = rows(connection, "SELECT * FROM stis_history")
    return [row for row in found if row.action in actions or not actions]


def status(connection):
    return rows(connection, "SELECT * FROM stis_status")[0]


def built(connection):
    """The worker's verified indexes, each as its table and definition."""
    found = rows(connection, "SELECT * FROM stis_indexes WHERE state = 'active'")
    return {f"{row.table_name.removeprefix('public.')} {row.definition}": row for row in found}


def invalid_indexes(connection):
    return [name for (name,) in connection.execute("SELECT indexrelid::regclass FROM pg_index WHERE NOT indisvalid")]


def let_cycles_pass(connection, count):
    seen = set()
    wait_for(lambda: seen.add(status(connection).last_look) or len(seen) > count)


def settle(connection, cycles=15):
    """Until the history has stood still for so many cycles, and nothing is on trial."""
    before = None
    for _ in attempts(180):
        if before == (before := history(connection)) and len(built(connection)) >= len(rows(connection, LIVE)):
            return
        let_cycles_pass(connection, cycles)


LIVE = "SELECT FROM stis_indexes WHERE state <> 'kept'"


def send_item(connection, payload, kind="default", urgency="normal", channel="uplink"):
    return value(connection, "SELECT stis_send(%s, %s, %s, %s)", [channel, payload, kind, urgency])


def take(connection, batch=1, lease="1 minute", piece_bytes=None, channel="uplink"):
    query = "SELECT * FROM stis_next(%s, %s, %s, %s) item (id, payload, kind)"
    return rows(connection, query, [channel, batch, lease, piece_bytes])


def ack(connection, item):
    return value(connection, "SELECT stis_ack(%s, %s)", [item.id, item.upto])


def backlog(connection, column="waiting"):
    return [getattr(row, column) for row in rows(connection, "SELECT * FROM stis_queue ORDER BY channel, level")]


# Over a link whose every item takes a millisecond or so, whatever its size.
TRANSFERS = """
    DO $$ DECLARE item stis_item; BEGIN
        PERFORM stis_access('uplink', CASE WHEN n > 2 THEN '0' ELSE '1' END) FROM generate_series(1, 20) n;
        FOR burst IN 1..{bursts} LOOP
            PERFORM stis_send('uplink', repeat('x', (2 ^ (8 + 8 * random()))::int)::bytea, (n % 3)::text,
                              CASE WHEN n % 5 = 0 THEN 'requested' ELSE 'normal' END) FROM generate_series(1, 20) n;
            FOR turn IN 1..20 LOOP
                SELECT * INTO item FROM stis_next('uplink');
                PERFORM pg_sleep(0.001), stis_ack(item.id);
            END LOOP;
        END LOOP;
    END $$"""


def tune(connection, *queries):
    """Has the worker act on these statements alone, and returns what it then has built, which may be nothing."""
    connection.execute("ANALYZE; SELECT stis_reset()")
    for query in queries * 5:
        connection.execute(query)
    began = value(connection, "SELECT clock_timestamp()")
    connection.execute("SELECT stis_apply()")
    wait_for(lambda: (now := status(connection)).worker_pid is None and now.last_review and now.last_review > began)
    return rows(connection, "SELECT * FROM stis_indexes WHERE state IN ('trial', 'active')")


def revert_all(connection):
    connection.execute("SELECT stis_revert(index_name::regclass) FROM stis_indexes")


def index_flags(connection):
    """For each index named as stis's, whether it is used, and whether it is kept up."""
    query = "SELECT indisvalid, indislive FROM pg_index JOIN pg_class x ON x.oid = indexrelid WHERE relname ^@ 'stis_'"
    return connection.execute(query).fetchall()


OWN_COMMENT = "Built by the stis worker, which may drop it again. stis_keep() takes it out of its hands."
