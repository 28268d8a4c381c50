"""The proof behind crates/advisor/src/vetted.txt: no index does harm that stis does not name."""

import itertools
import os
import re

import differential
import pytest
from helpers import ICU_STAND_IN, rows, value

from harness.cluster import ROOT, installed_path

LISTED = {
    (extension, method, name): finding
    for paragraph in (ROOT / "crates/advisor/src/vetted.txt").read_text().split("\n\n")[1:]
    for finding, extension, method, *names in [paragraph.split()]
    for name in names
}
# PostGIS's classes stay automatic in spite of this: a shape with a NaN coordinate upsets the order of `<<->>`.
TOLERATED = {("gist_geometry_ops_nd", "misorders")}
# A server with assertions stops in its own code for these, at a NaN or at an OID over 2^31.
ASSERTING = {("core", "gist", f"{it}_ops") for it in ("box", "circle", "point", "poly")}
ASSERTING.add(("core", "brin", "oid_minmax_multi_ops"))
WORDS_FOR = {
    "loses": ["miss rows"],
    "misorders": ["miss rows"],
    "raises": ["miss rows", "raises an error", "not been tested"],
    "size": ["miss rows", "2.7 kB"],
}
LOOSE = "CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level1', deterministic = false)"
FUNCTIONS = """
    SELECT proname, provariadic <> 0 AS is_variadic,
           ARRAY(SELECT format_type(t, -1) FROM unnest(proargtypes) t) AS types
    FROM pg_proc WHERE oid = ANY (%s::oid[])"""


@pytest.fixture(scope="module", params=range(int(os.environ.get("STIS_CLASS_SEEDS", "1"))))
def lab(cluster, request):
    with cluster.database() as name, cluster.connect(name) as db:
        db.execute(
            f"ALTER DATABASE {name} SET stis.mode = off; SET stis.mode = off; CREATE EXTENSION stis; {ICU_STAND_IN}"
        )
        differential.prepare(db, request.param)
        db.collations = ["", 'COLLATE "und-x-icu"'] + ["COLLATE loose"] * (not differential.fails(db, LOOSE))
        db.has_assertions = value(db, "SHOW debug_assertions") == "on"
        db.notices = []
        db.add_notice_handler(lambda notice: db.notices.append(notice.message_primary))
        yield db


def named_risks(db):
    """What stis says of the index `stis_tried`, which it takes for one of its own advice."""
    db.notices.clear()
    db.execute("TRUNCATE tried; INSERT INTO tried (id) VALUES (1)")
    db.execute("SELECT stis_recommend(queries => '{TABLE tried}')")
    return " ".join(it for it in db.notices if "has a risk" in it)


@pytest.mark.parametrize("method", ["btree", "hash", "gist", "spgist", "gin", "brin"])
def test_no_class_does_harm_that_is_not_named(lab, method):
    unnamed, classes = [], [it for it in rows(lab, differential.CLASSES) if it.method == method]
    for opclass in classes:
        assert opclass[:3] in LISTED
        if lab.has_assertions and opclass[:3] in ASSERTING:
            continue
        if opclass.name in differential.CRASHING:
            assert LISTED[opclass[:3]] == "loses"
            continue
        for kind in differential.STANDS_FOR.get(opclass.input, [opclass.input]):
            collations = lab.collations if kind in ("text", "text[]", "bpchar", "character varying") else [""]
            for collation, leading_key in itertools.product(collations, ["", "spot,"] if method == "gist" else [""]):
                harms = differential.harms(lab, opclass, kind, collation, leading_key) or {}
                risks = named_risks(lab) if harms else ""
                for harm, example in harms.items():
                    if not any(it in risks for it in WORDS_FOR[harm]) and (opclass.name, harm) not in TOLERATED:
                        unnamed.append((opclass.name, kind, collation, leading_key, harm, example))
    assert classes and unnamed == []


def test_every_listed_class_is_tried(lab):
    newer = {("ltree", "hash", "hash_ltree_ops")}
    assert {it[:3] for it in rows(lab, differential.CLASSES)} | newer == set(LISTED)


def test_the_test_sees_the_harms_that_are_known(lab):
    classes = {it[:3]: it for it in rows(lab, differential.CLASSES)}
    assert "loses" in differential.harms(lab, classes["btree_gist", "gist", "gist_inet_ops"], "inet")
    if not lab.has_assertions:
        assert {"loses", "raises"} <= set(differential.harms(lab, classes["core", "gist", "point_ops"], "point"))
    assert set(differential.harms(lab, classes["core", "btree", "text_ops"], "text")) == {"size"}


def total_functions():
    """The OIDs of those that stis takes to have a result for every row."""
    header = (installed_path("--includedir-server") / "utils" / "fmgroids.h").read_text()
    oids = dict(re.findall(r"#define (F_\w+) (\d+)", header))
    return [oids[name] for name in re.findall(r"pg_sys::(F_\w+)", (ROOT / "src/whatif/operand.rs").read_text())]


def test_no_function_that_counts_as_total_raises(lab):
    expressions = []
    for function in rows(lab, FUNCTIONS, [total_functions()]):
        arguments = [f"v{n}" for n in range(len(function.types))]
        arguments[-1] = "VARIADIC " * function.is_variadic + arguments[-1]
        expressions.append((f"pg_catalog.{function.proname}({', '.join(arguments)})", function.types))
    assert len(expressions) == len(total_functions()) > 0
    for point in "ST_SetSRID(ST_MakePoint(v0, v1), 4326)", "ST_Point(v0, v1)", "ST_Point(v0, v1, 4326)":
        expressions += [
            (it.format(point), ["double precision"] * 2) for it in ("ST_X({})", "ST_Y({})", "{}::geography")
        ]
    for expression, types in expressions:
        sources = [
            f"(SELECT v::{it} FROM given WHERE type = '{it}' AND id < 1003) s{n} (v{n})" for n, it in enumerate(types)
        ]
        assert not differential.fails(lab, f"SELECT count({expression}) FROM {', '.join(sources)}"), expression


@pytest.mark.parametrize("method", ["btree", "hash", "gist", "spgist", "gin", "brin"])
def test_only_a_hash_index_slows_down_with_duplicates(lab, method):
    def pages_for_one_more():
        plan = value(
            lab,
            "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) INSERT INTO tried SELECT 1, 'same' FROM generate_series(1, 100)",
        )
        return plan[0]["Plan"]["Shared Hit Blocks"]

    lab.execute(f"""DROP TABLE IF EXISTS tried; CREATE TABLE tried (id int, v varchar(20));
        CREATE INDEX stis_tried ON tried USING {method} (v);
        INSERT INTO tried SELECT 1, 'same' FROM generate_series(1, 2000)""")
    early = pages_for_one_more()
    lab.execute("INSERT INTO tried SELECT 1, 'same' FROM generate_series(1, 40000)")
    assert (pages_for_one_more() > 3 * early) == ("same key" in named_risks(lab)) == (method == "hash")
