"""Answers and writes with an index, against those without it."""

import psycopg
from awkward import MEANINGLESS, VALUES

ROWS = 1200
EXTENSIONS = "btree_gin btree_gist citext cube hstore intarray ltree pg_trgm postgis seg"
SETUP = """
    CREATE TYPE mood AS ENUM ('calm', 'busy', 'wild'); CREATE TYPE pair AS (a int, b text);
    ALTER TYPE mood ADD VALUE 'first' BEFORE 'calm'; ALTER TYPE mood ADD VALUE 'between' BEFORE 'wild';
    CREATE TABLE given (type text, id int, v text);
    -- Distances are floats to an index, so rows whose distances agree in seven digits may come in any order.
    CREATE FUNCTION rounded(numeric) RETURNS text RETURN to_char($1, '9.999999EEEE');
    CREATE FUNCTION rounded(float8) RETURNS text RETURN rounded($1::numeric);
    CREATE FUNCTION rounded(money) RETURNS text RETURN rounded($1::numeric);
    CREATE FUNCTION rounded(oid) RETURNS text RETURN $1::text;
    CREATE FUNCTION rounded(interval) RETURNS text RETURN rounded(extract(epoch FROM $1));
    CREATE FUNCTION answer(query text) RETURNS text LANGUAGE plpgsql AS $$
    DECLARE result text;
    BEGIN
        EXECUTE query INTO result;
        RETURN coalesce(result, '');
    EXCEPTION WHEN OTHERS THEN
        RETURN 'error: ' || sqlerrm;
    END $$"""
CLASSES = """
    SELECT coalesce(e.extname, 'core') AS extension, amname AS method, opcname AS name, opcfamily AS family,
           format_type(opcintype, -1) AS input
    FROM pg_opclass c JOIN pg_am a ON a.oid = opcmethod
    LEFT JOIN pg_depend d ON (d.classid, d.objid, d.deptype) = (c.tableoid, c.oid, 'e')
    LEFT JOIN pg_extension e ON e.oid = d.refobjid ORDER BY 1, 2, 3"""
OPERATORS = """
    SELECT format('OPERATOR(%%s.%%s)', oprnamespace::regnamespace, oprname), format_type(oprright, -1),
           amoppurpose = 'o'
    FROM pg_amop JOIN pg_operator o ON o.oid = amopopr
    WHERE amopfamily = %s AND format_type(amoplefttype, -1) IN (%s, %s, 'anyarray', 'anyrange', 'anymultirange')"""
STANDS_FOR = {
    "anyenum": ["mood"],
    "record": ["pair"],
    "anyarray": ["integer[]", "double precision[]", "money[]", "text[]"],
    "anyrange": [it for it in VALUES if it.endswith("range") and "multi" not in it],
    "anymultirange": [it for it in VALUES if it.endswith("multirange")],
    "geography": ["geography", "geography(Point)", "geography(Polygon)"],
}
BORROWS = {"cidr": "inet", "character varying": "text"}
# They crash a server that has PostGIS 3.3.
CRASHING = {"spgist_geography_ops_nd", "spgist_geometry_ops_nd"}
# The planner turns these into a class's operators.
CALLS = {
    "text": ["v LIKE {}"],
    "geometry": ["ST_DWithin(v, {}::geometry, 0.1)"],
    "geography": ["ST_DWithin(v, {}::geography, 9000)"],
}
SCANS = ["seqscan", "indexscan", "bitmapscan"]


def prepare(db, seed):
    """Fills the table `given`. Odd values have ids from 1, and ordinary ones from 1,001."""
    db.execute("".join(f"CREATE EXTENSION {it};" for it in EXTENSIONS.split()) + SETUP)
    db.execute(f"SET TimeZone = 'Europe/Berlin'; SET jit = off; SELECT setseed({1 / (seed + 1)})")
    for kind, (ordinary, odd) in VALUES.items():
        drawn = (
            f"SELECT id, (random() * 999)::int n, random() x, random() y FROM generate_series(1001, {1000 + ROWS}) id"
        )
        db.execute(f"INSERT INTO given SELECT $${kind}$$, id, (({ordinary})::{kind})::text FROM ({drawn}) drawn")
        for number, text in enumerate([*odd, None, *MEANINGLESS * kind.startswith("geo")], 1):
            # Older servers refuse some, such as an infinite interval.
            fails(
                db,
                f"INSERT INTO given SELECT %s, %s, %s::text WHERE num_nulls(%s::{kind}) >= 0",
                kind,
                number,
                text,
                text,
            )
    db.execute("CREATE INDEX ON given (type, id); ANALYZE given")


def fails(db, statement, *values):
    try:
        db.execute(statement, values or None)
    except psycopg.Error as error:
        assert not db.broken, error
        return error
    return None


def questions(db, opclass, kind):
    def other_side(wanted):
        if wanted == "anyelement":
            return db.execute(
                "SELECT rngsubtype::regtype::text FROM pg_range WHERE %s::regtype IN (rngtypid, rngmultitypid)", [kind]
            ).fetchone()[0]
        if wanted in ("anyrange", "anymultirange"):
            return kind.replace("multi", "").replace("range", wanted.removeprefix("any"))
        return kind if wanted in STANDS_FOR else wanted

    def probes(of, operator=""):
        chosen = "SELECT quote_literal(v) FROM given WHERE type = %s AND id BETWEEN 1 AND 1004 AND v IS NOT NULL"
        # A test of similarity takes seconds with a long value.
        return [
            text
            for (text,) in db.execute(chosen, [of])
            if text.strip("'") not in MEANINGLESS and (len(text) < 200 or operator.endswith(".=)"))
        ]

    tests = ["v IS NULL"] + [call.format(it) for call in CALLS.get(opclass.input, []) for it in probes(kind)]
    distances = []
    for operator, wanted, is_distance in db.execute(
        OPERATORS, [opclass.family, opclass.input, BORROWS.get(opclass.input)]
    ).fetchall():
        other = other_side(wanted)
        (distances if is_distance else tests).extend(f"v {operator} {it}::{other}" for it in probes(other, operator))
    # Without an index PostGIS finds points inside an empty shape, and polygons near their antipodes.
    # So its odd shapes are only there to hide others.
    compared = "FROM tried WHERE id > " + ("1000" if opclass.extension == "postgis" else "0")
    if opclass.extension == "postgis":
        tests = [it for it in tests if "EMPTY" not in it]
    # On 15, the distance from the last timestamp to the first overflows without an index.
    distances = [it for it in distances if "294276" not in it]
    return [f"SELECT (count(*), sum(hashint4(id)))::text {compared} AND {it}" for it in tests] + [
        f"SELECT array_agg(rounded(d))::text FROM (SELECT {it} d {compared} ORDER BY 1 LIMIT 10) nearest"
        for it in distances
    ]


def answers(db, queries, scan):
    db.execute("".join(f"SET enable_{it} = {it == scan};" for it in SCANS))
    found = db.execute("SELECT answer(query) FROM unnest(%s::text[]) query", [queries]).fetchall()
    db.execute("".join(f"RESET enable_{it};" for it in SCANS))
    return [text for (text,) in found]


def harms(db, opclass, kind, collation="", leading_key=""):
    """Leaves the index `stis_tried`, and returns an example of each harm that it did. None if it cannot be made."""
    # Nearly empty pages make a deep tree of few rows.
    options = {"brin": "WITH (pages_per_range = 1)", "gin": "WITH (fastupdate = off)"}.get(
        opclass.method, "WITH (fillfactor = 10)"
    )
    schema = "pg_catalog" if opclass.extension == "core" else "public"
    db.execute(f"""DROP TABLE IF EXISTS tried;
        CREATE TABLE tried (id int, v {kind} {collation}, spot geometry DEFAULT ST_Point(random(), random()))
        WITH (fillfactor = 30)""")
    if fails(
        db,
        f"CREATE INDEX stis_tried ON tried USING {opclass.method} ({leading_key} v {schema}.{opclass.name}) {options}",
    ):
        return None
    found = {}

    def write(statement, *values):
        if error := fails(db, statement, *values):
            is_size = isinstance(error, psycopg.errors.ProgramLimitExceeded) or "failed to add item" in str(error)
            found.setdefault("size" if is_size else "raises", error.diag.message_primary)

    def compare():
        for scan in SCANS[1:]:
            for query, right, answer in zip(queries, expected, answers(db, queries, scan), strict=True):
                if answer != right and not right.startswith("error"):
                    harm = "raises" if answer.startswith("error") else "misorders" if "nearest" in query else "loses"
                    found.setdefault(harm, f"{query:.200}: {answer:.80} for {right:.80}")

    insert = f"INSERT INTO tried SELECT id, v::{kind} FROM given WHERE type = %s AND id BETWEEN %s AND %s"
    odd = [number for (number,) in db.execute("SELECT id FROM given WHERE type = %s AND id < 1000", [kind])]
    for first in range(1001, 1001 + ROWS, ROWS // 3):
        for number in odd:
            write(insert, kind, number, number)
        write(insert, kind, first, first + ROWS // 3 - 1)
    write("VACUUM tried")
    queries = questions(db, opclass, kind)
    expected = answers(db, queries, "seqscan")
    compare()
    # On 18 a sorted GiST build takes all memory if two keys do not fit in a page.
    if not (opclass.method == "gist" and "size" in found):
        write("REINDEX INDEX stis_tried")
        compare()
    return found
