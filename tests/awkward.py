"""For each type, SQL for an ordinary value, and the values that trip indexes up.

An ordinary value is made from `n`, a whole number below 1,000, and `x` and `y`, which lie between 0 and 1.
"""

import random

NOISE = random.Random(0).randbytes(6000).hex()
DIGITS = "".join(random.Random(0).choices("123456789", k=12000))
FLOATS = ["NaN", "Infinity", "-Infinity", "0", "-0"]
DOUBLES = [*FLOATS, "1.7976931348623157e308", "-1e200", "1e200", "5e-324"]
WORDS = ["", " ", "a", "A", "a ", "a\t", "ab", "Ab", "a-b", "é", "e\u0301", "ß", "ss", "İ", "語", "%", "abc%", "%b1%"]
TEXTS = [*WORDS, "a" * 5000, "a" * 5000 + "b", NOISE]
MOMENTS = ["infinity", "-infinity", "4713-01-01 BC", "2024-03-31 02:30", "2024-10-27 02:30"]
LATE = ["294276-12-30 23:59:59.999999", "294276-12-30 23:59:59.999998"]
ADDRESSES = ["0.0.0.0/0", "::/0", "10.0.0.0/8", "10.0.0.0/24", "255.255.255.255", "::1", "::ffff:10.0.0.1"]
ADDRESSES += ["2001:db8::/32", "2001:db8::1", "2001:db8::2", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"]
ADDRESS = "CASE n % 2 WHEN 0 THEN '10.0.0.0'::inet ELSE '2001:db8::' END + n"
POINTS = [f"({a},0.5)" for a in DOUBLES] + ["(NaN,NaN)", "(1e200,1e200)", "(0.5,0.5)", "(0.5000005,0.5)"]
MOMENT = "'2024-03-31'::timestamp + n * interval '7 h'"
SHAPES = ["POINT EMPTY", "GEOMETRYCOLLECTION EMPTY", "POLYGON EMPTY", "POINT(180 90)", "POINT(-180 -90)"]
SHAPES += ["POINT Z(1 1 1)", "POINT ZM(1 1 1 1)", "POLYGON((0 0,1 0,1 1,0 0))", "POLYGON((179 0,-179 0,179 1,179 0))"]
SHAPES += ["LINESTRING(" + ",".join(f"{n / 3000} {n * 7 % 11 / 11}" for n in range(1000)) + ")"]
# A table can hold these, but PostGIS gives no meaning to a search for one.
MEANINGLESS = ["POINT(NaN 1)", "POINT(1 NaN)", "POINT(1e300 1e300)", "POINT(-1e300 1)", "POINT(1e999 1)"]


def integers(bits):
    top = 2 ** (bits - 1)
    return "n", [str(it) for it in (-top, 1 - top, -1, 0, top - 2, top - 1)]


def ranges(kind, low, step, *odd):
    return f"{kind}({low}, {low} + n % 9 * {step})", ["empty", "(,)", *odd]


RANGES = {
    "int4range": ranges("int4range", "n", "1", "[-2147483648,2147483647)", "(,0)", "[5,)"),
    "int8range": ranges("int8range", "n", "1", "[-9223372036854775808,9223372036854775807)", "(,0)"),
    "numrange": ranges("numrange", "n", "0.5", "[1,NaN]", "[NaN,NaN]", "[-Infinity,Infinity]", f"[1,{DIGITS}]"),
    "daterange": ranges("daterange", "'2024-01-01'::date + n", "1", "[-infinity,infinity]", "[infinity,)"),
    "tsrange": ranges("tsrange", MOMENT, "interval '9 h'", "[-infinity,infinity]", "[infinity,infinity]"),
    "tstzrange": ranges("tstzrange", MOMENT, "interval '9 h'", "[-infinity,infinity]", "[infinity,infinity]"),
}
VALUES = {
    "boolean": ("n % 2 = 0", []),
    "smallint": integers(16),
    "integer": integers(32),
    "bigint": integers(64),
    "oid": ("n", ["0", "2147483648", "4294967295"]),
    "xid": ("n::text", ["0", "4294967295"]),
    "cid": ("n::text", ["0", "4294967295"]),
    "xid8": ("n::text", ["0", "18446744073709551615"]),
    "tid": ("format('(%s,1)', n)", ["(0,0)", "(4294967295,65535)"]),
    "pg_lsn": ("format('0/%s', n)", ["0/0", "FFFFFFFF/FFFFFFFF"]),
    "real": ("x", [*FLOATS, "3.4e38", "-3.4e38", "1e-45"]),
    "double precision": ("x", DOUBLES),
    "numeric": ("x", [*FLOATS, "1.0", "1.00", "1e1000", "-1e1000", "1e-1000", DIGITS]),
    "money": ("n", ["-92233720368547758.08", "92233720368547758.07", "92233720368547758.06", "0"]),
    "date": ("'2024-01-01'::date + n", [*MOMENTS, "5874897-12-31"]),
    "timestamp without time zone": (MOMENT, MOMENTS + LATE),
    "timestamp with time zone": (MOMENT, [*MOMENTS, *LATE, "2024-10-27 02:30+02", "2024-10-27 02:30+01"]),
    "time without time zone": ("'00:00'::time + n * interval '1 min'", ["00:00", "24:00", "23:59:59.999999"]),
    "time with time zone": (
        "format('%s:00+%s', n % 24, n % 7)",
        ["24:00-15:59", "00:00+15:59", "12:00+00", "13:00+01", "11:00-01"],
    ),
    "interval": (
        "n * interval '7 h'",
        ["1 mon", "30 days", "720 h", "178000000 years", "-178000000 years", "1 mon -30 days", "infinity", "-infinity"],
    ),
    '"char"': ("chr(33 + n % 90)", ["", "\\377", "\\200"]),
    "name": ("md5(n::text)", TEXTS),
    "text": ("md5(n::text)", TEXTS),
    "character varying": ("md5(n::text)", TEXTS),
    "bpchar": ("md5(n::text)", TEXTS),
    "citext": ("md5(n::text)", TEXTS),
    "bytea": ("sha256(n::text::bytea)", ["", "\\x00", "\\x0000", "\\xff", "\\xff00", NOISE]),
    '"bit"': ("n::bit(12)", ["", "0", "00", "1", "10", "111111111", "x" + NOISE]),
    "bit varying": ("n::bit(12)", ["", "0", "00", "1", "10", "111111111", "x" + NOISE]),
    "uuid": ("md5(n::text)", ["0" * 32, "f" * 32, "f" * 31 + "e"]),
    "inet": (ADDRESS, [*ADDRESSES, "10.0.0.1/8", "10.0.0.2/24"]),
    "cidr": (ADDRESS, ADDRESSES),
    "macaddr": ("left(md5(n::text), 12)", ["0" * 12, "f" * 12]),
    "macaddr8": ("left(md5(n::text), 16)", ["0" * 16, "f" * 16, "f" * 15 + "e"]),
    "mood": ("(enum_range(NULL::mood))[1 + n % 3]", ["first", "between"]),
    "pair": ("row(n, md5(n::text))", ["(,)", "(1,)", f"(1,{NOISE})"]),
    "oidvector": ("format('%s 1', n)", ["", " ".join(DIGITS[n : n + 9] for n in range(2000))]),
    "aclitem": ("makeaclitem(0, 10, 'SELECT', n % 2 = 0)", []),
    "point": ("point(x, y)", POINTS),
    "box": ("box(point(x, y), point(x + 0.05, y + 0.05))", [f"({it},(0.4,0.4))" for it in POINTS]),
    "circle": ("circle(point(x, y), 0.05)", [f"<{it},1>" for it in POINTS] + ["<(0,0),1e300>", "<(0,0),NaN>"]),
    "polygon": ("polygon(4, circle(point(x, y), 0.05))", [f"({it},(0.4,0.4),(0.4,0.6))" for it in POINTS]),
    "integer[]": (
        "ARRAY[n, n % 7]",
        ["{}", "{NULL}", "{1,NULL}", "{1,1}", "{{1,2},{3,4}}", "[5:5]={1}", "{-2147483648,2147483647}"],
    ),
    "double precision[]": ("ARRAY[x, n % 7]", ["{}", "{NaN}", "{-0}", "{0}", "{Infinity,NULL}"]),
    "money[]": ("ARRAY[n::money]", ["{}"]),
    "text[]": ("ARRAY[n::text, 'a']", ["{}", "{NULL}", '{""}', "{A}", "{k,0}", "{" + NOISE + "}"]),
    "jsonb": (
        "jsonb_build_object('k', n, 'a', jsonb_build_array(n % 7, 'a'))",
        [
            *("null", "{}", "[]", '"a"', '["a"]', "1", "[1.00]", '{"k": 1.0}', '{"k": null}', '{"a": {}}', '{"a": []}'),
            *(f'{{"{NOISE}": "{NOISE}"}}', f"[{DIGITS}]", "[" * 300 + "]" * 300),
        ],
    ),
    "jsonpath": ("format('$.k ? (@ == %s)', n)", ["$", "$.k", "$.a[*] == 1", "$.k == null", "!($.k == 1)", "$.**.k"]),
    "tsvector": (
        "to_tsvector('simple', format('w%s a%s', n, n % 7))",
        ["", "a:1A b:2B", "b a", NOISE[:2000], " ".join(NOISE[n : n + 9] for n in range(3000))],
    ),
    "tsquery": ("format('w%s | a%s', n, n % 7)", ["", "!a", "a:*", "a <-> b", "a:B", "!a:B", "a & !b"]),
    "hstore": ("hstore(ARRAY['k', n::text, 'a', 'b'])", ["", "k=>NULL", '""=>""', f"{NOISE}=>{NOISE}"]),
    "ltree": ("format('a.b%s.c%s', n % 7, n)", ["", "a", ".".join(NOISE[n : n + 9] for n in range(2000))]),
    "ltree[]": ("ARRAY[format('a.b%s', n)]", ["{}", '{""}', "{NULL}"]),
    "lquery": ("format('*.b%s.*', n % 7)", ["*", "!a.*", "A@.*"]),
    "ltxtquery": ("format('b%s', n % 7)", ["!a", "A@"]),
    "query_int": ("format('%s | 1', n)", ["!1"]),
    "cube": ("cube(ARRAY[x, y])", ["()", "(1,2,3)", *POINTS]),
    "seg": ("format('%s .. %s', n, n + 5)", ["0 ..", ".. 0", "-3e38 .. 3e38"]),
    "geometry": ("ST_Point(x, y)", [*SHAPES, "POLYGON((0 0,1 1,1 0,0 1,0 0))", "CIRCULARSTRING(0 0,1 1,2 0)"]),
    "geography": ("ST_Point(x, y)", [*SHAPES, "LINESTRING(0 0,180 0)"]),
    "geography(Point)": ("ST_Point(x, y)", ["POINT EMPTY", "POINT(180 90)", "POINT(-180 -90)", "POINT(400 100)"]),
    "geography(Polygon)": (
        "ST_Expand(ST_Point(x, y), 0.05)",
        [it for it in SHAPES if it.startswith("POLYGON")] + ["POLYGON((0 0,180 0,90 45,0 0))"],
    ),
    **RANGES,
    **{
        name.replace("range", "multirange"): (f"multirange({ordinary})", ["{}", *(f"{{{it}}}" for it in odd)])
        for name, (ordinary, odd) in RANGES.items()
    },
}
VALUES["int4multirange"][1].append("{" + ",".join(f"[{n}{DIGITS[n]},{n}{DIGITS[n]}]" for n in range(1, 2000)) + "}")
VALUES["int4multirange"][1].append("{[1,2),[500,502),[900,903)}")
