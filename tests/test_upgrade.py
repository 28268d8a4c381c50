"""Packages, and what is kept through a new version of stis, a dump and pg_upgrade."""

import os
import re
import subprocess
from functools import partial

import pytest
from helpers import (
    BY_OWNER,
    BY_PRICE,
    ITEMS,
    built,
    configure,
    created,
    history,
    rows,
    send_item,
    take,
    value,
    wait_for,
)

from harness.clients import Clients
from harness.cluster import PG_CONFIG, ROOT, install_privately, installed_path, mirror_server, private_cluster

VERSION = re.findall(r"default_version = '(.*)'", (ROOT / "stis.control").read_text())[0]
FIRST_VERSION = "0.1.0"
UNCOMMENTED = """
    SELECT (pg_identify_object(classid, objid, 0)).identity FROM pg_depend
    WHERE refobjid = (SELECT oid FROM pg_extension WHERE extname = 'stis') AND deptype = 'e'
      AND NOT EXISTS (SELECT FROM pg_description WHERE (classoid, objoid) = (classid, objid))
      AND NOT EXISTS (SELECT FROM pg_depend own WHERE (own.objid, own.deptype) = (pg_depend.objid, 'i'))"""


def stored(connection):
    models = "SELECT kind, trained_at, device, timings, corrects, model FROM stis_internal.stis_models"
    specs = "SELECT id, table_name, columns, group_by FROM stis_internal.stis_approx_specs"
    return [rows(connection, query) for query in ("TABLE stis_history", models, specs)], sorted(built(connection))


def check_that_all_is_kept(connection, before):
    assert stored(connection) == before
    assert rows(connection, "SELECT FROM stis_recommend(queries => %s, method => 'ddpg')", [[BY_PRICE]])
    assert [item.payload for item in take(connection, 5)] == [b"fire", b"tracks"]
    assert send_item(connection, b"new") == 3
    connection.execute("SELECT stis_revert(index_name::regclass) FROM stis_indexes")
    wait_for(lambda: history(connection, "revert"))


def test_history_indexes_models_and_items_outlast_an_update_a_dump_and_pg_upgrade():
    older = os.environ.get("OLDER_PG_CONFIG") or PG_CONFIG
    with private_cluster({}, install=partial(install_privately, pg_config=older)) as old, private_cluster({}) as new:
        with old.connect() as db:
            db.execute(f"CREATE EXTENSION stis VERSION '{FIRST_VERSION}'; {ITEMS}; ANALYZE")
            configure(db, naptime="100ms")
            with Clients(old, "postgres", {BY_OWNER: 1}):
                wait_for(lambda: built(db))
            configure(db, mode="off")
            db.execute("SELECT stis_train(queries => %s), stis_approx_train('items', '{price}')", [[BY_PRICE]])
            send_item(db, b"tracks")
            send_item(db, b"fire", urgency="alarm")
            before = stored(db)

            # Through every released step, and then one such as the next release will bring.
            folder = f"{old.programs}".removesuffix(str(installed_path("--bindir", older)))
            scripts = f"{folder}{installed_path('--sharedir', older)}/extension"
            with open(f"{scripts}/stis--{VERSION}--next.sql", "w") as step:
                step.write("CREATE VIEW stis_internal.stis_novelty AS TABLE stis_internal.stis_log")
            os.chmod(step.name, 0o644)
            db.execute("ALTER EXTENSION stis UPDATE")
            with db.transaction(force_rollback=True):
                db.execute("ALTER EXTENSION stis UPDATE TO next")
                assert stored(db) == before

        with new.database() as copy:
            new.psql(copy, old.client("pg_dump", "postgres"))
            with new.connect(copy) as restored:
                check_that_all_is_kept(restored, before)

        # With or without stis, Debian's 15.20 gives every column an option that later versions refuse.
        old.psql("postgres", "UPDATE pg_attribute SET attoptions = NULL WHERE attoptions::text ~ 'pg_attver'")
        old.stop()
        new.stop()
        for cluster in old, new:
            (cluster.data / "pg_hba.conf").write_text("local all all trust\nhost all all 127.0.0.1/32 scram-sha-256\n")
        sides = [
            "-b",
            old.programs,
            "-B",
            new.programs,
            "-d",
            old.data,
            "-D",
            new.data,
            "-p",
            str(old.port),
            "-P",
            str(new.port),
        ]
        new.as_server([new.programs / "pg_upgrade", "-U", "postgres", "--no-sync", *sides])
        new.password = old.password
        new.start({})
        with new.connect() as upgraded:
            check_that_all_is_kept(upgraded, before)


def test_the_versions_agree_and_every_object_has_a_comment(db):
    assert f'version = "{VERSION}"' in (ROOT / "Cargo.toml").read_text()
    assert f"## {VERSION}\n" in (ROOT / "CHANGELOG.md").read_text()
    assert value(db, "SELECT extversion FROM pg_extension WHERE extname = 'stis'") == VERSION
    assert not rows(db, UNCOMMENTED)


@pytest.mark.skipif(
    not str(installed_path("--bindir")).startswith("/usr/lib/postgresql"), reason="needs a server of apt"
)
@pytest.mark.parametrize("kind", ["tar.gz", "deb"])
def test_a_package_installs_outside_the_checkout_and_gives_advice(cluster, tmp_path, kind):
    major = value(cluster.connect(), "SELECT current_setting('server_version_num')::int / 10000")
    subprocess.run([ROOT / "scripts" / "package.sh", str(major), f"target/pg{major}", tmp_path], check=True)
    (package,) = tmp_path.glob(f"*.{kind}")

    def install(prefix):
        programs = mirror_server(prefix)
        if kind == "deb":
            subprocess.run(["dpkg-deb", "--extract", package, prefix], check=True)
        else:
            subprocess.run(["tar", "--extract", "--strip-components=1", "--file", package], cwd=tmp_path, check=True)
            subprocess.run([tmp_path / "install.sh", PG_CONFIG], env=os.environ | {"DESTDIR": str(prefix)}, check=True)
        return programs

    with private_cluster({}, install=install) as fresh, fresh.connect() as db:
        db.execute(f"CREATE EXTENSION stis; {ITEMS}; ANALYZE; SELECT stis_reset(); {BY_OWNER}")
        assert created(db) == ["public.items USING btree (owner_no)"]
