"""PostgreSQL's own regression and isolation suites, with stis preloaded and its worker on, against a plain server.

`make test-server` runs this on a server built with assertions, which has its source beside it.
"""

import difflib
import re

import pytest

from harness.cluster import installed_path, private_cluster

SOURCE = installed_path("--bindir").parent / "source" / "src" / "test"
SUITES = {
    "regress": ("pg_regress", "parallel_schedule"),
    "isolation": ("pg_isolation_regress", "isolation_schedule"),
}
# In template0, which the suites make their databases from.
INSTALL = "CREATE SCHEMA stis; CREATE EXTENSION stis SCHEMA stis"
# The suite vacuums each table once, right after loading it. Any snapshot that is open then, as the worker's first can
# be, keeps its pages from being marked all-visible, and index-only scans in create_index lose. So both runs try again.
VACUUM_AGAIN = (
    "SELECT 'VACUUM tenk1' FROM pg_class, pg_sleep(0.2) WHERE relname = 'tenk1' AND relallvisible = 0 \\gexec\n" * 10
)
# The lines that these list from the catalog, and the counts of rows.
EXPLAINED = {
    # Two of stis's columns are stored uncompressed.
    "type_sanity": r"\+ \d+ \| (model|payload) \| 17 \| bytea|-\(0 rows\)|\+\(2 rows\)",
    # stis has two event triggers.
    "event_trigger": r"\+ ~stis.*|-\(3 rows\)|\+\(5 rows\)",
}


def write_schedule(folder, original):
    for name, text in ("sql/vacuum_again.sql", "\\set ECHO none\n" + VACUUM_AGAIN), ("expected/vacuum_again.out", ""):
        (folder / name).parent.mkdir()
        (folder / name).write_text(text)
    (folder / "schedule").write_text(
        original.read_text().replace("test: test_setup\n", "test: test_setup\ntest: vacuum_again\n")
    )


def results(suite, has_stis):
    settings = {"max_prepared_transactions": 10, "stis.naptime": "1s"}
    with private_cluster(settings | {"shared_preload_libraries": "stis" * has_stis}) as cluster:
        (cluster.data / "pg_hba.conf").write_text("host all all 127.0.0.1/32 trust\n")
        cluster.psql("postgres", "SELECT pg_reload_conf(); ALTER DATABASE template0 ALLOW_CONNECTIONS true")
        cluster.psql("template0", INSTALL * has_stis)
        cluster.psql("postgres", "ALTER DATABASE template0 ALLOW_CONNECTIONS false")
        program, schedule = SUITES[suite]
        write_schedule(cluster.home, SOURCE / suite / schedule)
        options = [
            "--schedule=schedule",
            f"--inputdir={SOURCE / suite}",
            f"--dlpath={SOURCE / suite}",
            f"--bindir={cluster.programs}",
        ]
        options += ["--host=127.0.0.1", f"--port={cluster.port}", "--user=postgres"]
        cluster.as_server([SOURCE / suite / program, *options], check=False)
        assert not cluster.has_crashed()
        outputs = (cluster.home / "results").glob("*.out")
        return {it.stem: it.read_text(errors="replace").replace(str(cluster.home), "") for it in outputs}


def unpadded(output):
    """psql pads each column to its widest value, so one more row can change all the others."""
    return re.sub(r"([ -])\1+", r"\1", output).splitlines()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("suite", SUITES)
def test_the_results_are_the_same(suite):
    plain, with_stis = results(suite, False), results(suite, True)
    assert len(plain) > 100 and plain.keys() == with_stis.keys()
    unexplained = {}
    for test in plain:
        lines = difflib.unified_diff(unpadded(plain[test]), unpadded(with_stis[test]), n=0, lineterm="")
        changes = [line for line in lines if not re.match(r"@@|--- $|\+\+\+ ", line)]
        if not all(re.fullmatch(EXPLAINED.get(test, ""), line) for line in changes):
            unexplained[test] = changes
    assert unexplained == {}
