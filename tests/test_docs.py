"""Runs the manual's examples as they are printed, and follows its links."""

import re
from contextlib import suppress
from threading import Timer

import pytest
from helpers import BY_OWNER, wait_for

from harness.cluster import ROOT, private_cluster

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
FENCE = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def blocks(page, language="sql"):
    return [body for kind, body in FENCE.findall((DOCS / page).read_text()) if kind == language]


def examples(page):
    return "".join(blocks(page))


def run_examples(cluster, database, page):
    return cluster.psql(database, examples(page))


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the project."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def outline(output):
    """The lines that psql printed, in any order, and less what varies between runs: padding, figures and suffixes."""
    masked = re.sub(r"_[0-9a-f]{6}\b|[\d.]*\d|--+", "", output)
    return sorted(" ".join(line.split()) for line in masked.splitlines() if line.strip())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for path, anchor in links(page):
        assert path.exists()
        if anchor:
            assert anchor in anchors(path)


def test_the_readme_links_to_every_page():
    assert set(DOCS.glob("*.md")) <= {path for path, _ in links(ROOT / "README.md")}


def test_the_first_run_prints_what_the_manual_shows(own_cluster):
    create, load, advise, tune, undo, clean_up = blocks("getting-started.md")
    shown_advice, shown_history, shown_indexes = map(outline, blocks("getting-started.md", "text"))

    def run(script):
        return outline(own_cluster.client("psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-d", "stis_tour", text=script))

    def run_until(script, shown):
        """On a busy machine the worker can need more traffic, as the page says."""
        printed, query = run(script), script.splitlines()[-1]
        for _ in range(6):
            if printed == shown:
                break
            printed = run(f"CALL traffic(); {query}")
        return printed

    own_cluster.psql("postgres", create + load)
    assert run(advise) == shown_advice
    assert run_until(tune, shown_history) == shown_history
    assert run_until(undo, shown_indexes) == shown_indexes
    own_cluster.psql("stis_tour", clean_up)


def test_the_tasks_and_the_troubleshooting_queries_run(own_cluster):
    def psql(script):
        return own_cluster.psql("shop", script)

    own_cluster.psql("postgres", "CREATE DATABASE shop")
    load = blocks("getting-started.md")[1].replace("pg_sleep(0.2)", "1")
    psql(f"CREATE EXTENSION stis; {load} CALL traffic(); SELECT stis_apply()")
    wait_for(lambda: psql("SELECT count(*) FROM stis_history WHERE action = 'create'") == "2\n")
    assert psql(examples("troubleshooting.md")).startswith("auto|")

    script = examples("tasks.md")
    for name in psql("SELECT index_name FROM stis_indexes").split():
        stem = name.removeprefix("public.")[:-6]
        script = re.sub(rf"{stem}[0-9a-f]{{6}}", name, script)
    with private_cluster({}, own_cluster) as standby:
        script = script.replace("host 'replica.example'", f"host '127.0.0.1', port '{standby.port}'")
        output = psql(script.replace("secret", standby.password))
    assert "CREATE INDEX CONCURRENTLY stis_rides_receipt_idx ON public.rides" in output
    assert "Index Scan using by_receipt on rides" in output
    assert "replica|standby||standby" in output
    # Of the worker's two indexes, only the one that was kept outlives the removal.
    left = psql("SELECT indexname FROM pg_indexes WHERE indexname LIKE 'stis%'")
    assert re.fullmatch(r"stis_rides_pickup_\w+\n", left)


def test_the_examples_of_approximate_aggregates_run(cluster, database):
    assert len(re.findall(r"avg\(km\).*model", run_examples(cluster, database, "approximate.md"))) == 3


def test_the_examples_of_the_queue_run_and_its_loop_forwards_an_item(cluster, database):
    assert "engine fire|default|1|t" in run_examples(cluster, database, "queue.md")
    (loop,) = blocks("queue.md", "python")
    names, sent = {}, []
    exec(loop, names)

    def transmit(item, start, size, payload):
        sent.append(payload)
        if len(sent) == 2:
            raise StopIteration
        Timer(0.3, cluster.psql, [database, "SELECT stis_send('uplink', 'later')"]).start()

    with cluster.connect(database) as connection, suppress(StopIteration):
        names["forward"](connection, transmit)
    assert sent == [b"last night's tracks", b"later"]


def test_the_examples_of_the_readme_and_of_training_run(cluster, database, db):
    db.execute(f"DROP EXTENSION stis; {BY_OWNER}")
    assert "CREATE INDEX" in run_examples(cluster, database, "../README.md")
    assert "CREATE INDEX" in run_examples(cluster, database, "learning.md")
