"""stis_report(), and odd names and encodings through every feature."""

import html
import re

import pytest
from helpers import BY_OWNER, approx, backlog, built, configure, created, rows, send_item, take, value, wait_for

from harness.clients import Clients


def report(connection):
    page = value(connection, "SELECT stis_report()")
    assert page.isascii() and not re.search(r"<(script|img|link|b )|(src|href)=\"", page)
    return page


def test_it_has_every_part(tuned, send):
    assert "No traffic" in report(tuned)
    clients = send(BY_OWNER)
    wait_for(lambda: built(tuned))
    clients.mix = {}
    configure(tuned, mode="advise")
    tuned.execute("SELECT * FROM items WHERE price = 7; SELECT stis_train()")
    page = report(tuned)
    assert BY_OWNER in page and "It helps" in page and "USING btree (price);" in page
    assert re.search(r"Before</h4><pre>Seq Scan.*After</h4><pre>.*Index Scan", page, re.DOTALL)
    assert page.count("<svg") == 5


def test_it_shows_only_what_the_caller_may_see(db, log_in):
    db.execute("GRANT SELECT ON items TO PUBLIC; SELECT * FROM items WHERE code = 'top secret'")
    clerk, monitor = log_in("clerk"), log_in("monitor")
    db.execute("GRANT pg_read_all_stats TO monitor")
    clerk.execute(BY_OWNER)
    assert BY_OWNER in report(clerk) and "secret" not in report(clerk)
    assert "secret" in report(monitor) and "<pre>" not in report(monitor)
    assert "<pre>" in report(db)


@pytest.mark.parametrize("encoding, word", [("UTF8", "你的车"), ("SQL_ASCII", "你的车"), ("LATIN1", "größe")])
def test_odd_names_work_everywhere(cluster, encoding, word):
    name = f"<b a='\">&{word * 5}"
    table = column = '"{}"'.format(name.replace('"', '""'))
    query = f"SELECT * FROM {table} WHERE {column} = 7 AND note <> '<script>{word * 40}'"
    with cluster.database(options=f"ENCODING '{encoding}' LOCALE 'C'") as other, cluster.connect(other) as db:
        db.execute(f"""
            CREATE EXTENSION stis;
            CREATE TABLE {table} AS SELECT n * 7919 % 3001 AS {column}, '{word}' || n % 2 AS note
            FROM generate_series(1, 30000) n;
            ANALYZE; {query}""")
        assert created(db) == [f"public.{table} USING btree ({column})"]
        assert "Index" in str(rows(db, "SELECT stis_explain(%s, %s)", [query, [f"CREATE INDEX ON {table} ({column})"]]))
        assert f"public.{table} USING btree ({column});" in html.unescape(report(db))

        configure(db, naptime="100ms")
        with Clients(cluster, other, {query: 1}):
            wait_for(lambda: built(db))
        assert "It helps" in report(db) and word * 10 in html.unescape(report(db))
        db.execute("SELECT stis_revert(index_name::regclass) FROM stis_indexes")
        wait_for(lambda: not rows(db, "TABLE stis_indexes"))

        assert [row.groups for row in approx(db, f"SELECT avg({column}) FROM {table} GROUP BY note")] == [
            {"note": f"{word}{n}"} for n in (0, 1)
        ]
        send_item(db, b"x", name, channel=name)
        assert [item.kind for item in take(db, channel=name)] == [name] and backlog(db, "channel")[0] == name
