import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg
import pytest
from helpers import ICU_STAND_IN, ITEMS, configure, evenly, value

from harness.clients import Clients
from harness.cluster import SERVER_ENVIRONMENT, private_cluster


@pytest.fixture(scope="session", autouse=True)
def simulated_disk():
    with tempfile.TemporaryDirectory(prefix="stis-") as folder:
        library = Path(folder) / "disk.so"
        source = Path(__file__).with_name("disk.c")
        subprocess.run(["cc", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o", library, source], check=True)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        SERVER_ENVIRONMENT["LD_PRELOAD"] = str(library)
        yield


@pytest.fixture(scope="session")
def cluster():
    with private_cluster({"max_locks_per_transaction": 128, "autovacuum": "off"}) as running:
        yield running


@pytest.fixture
def database(cluster):
    with cluster.database() as name:
        cluster.psql(name, f"CREATE EXTENSION stis; {ICU_STAND_IN}")
        yield name


@pytest.fixture
def db(cluster, database):
    """A superuser's connection to a new database with stis and the table `items`. Its notices are in `.notices`."""
    with cluster.connect(database) as connection:
        connection.execute(ITEMS)
        connection.execute("VACUUM ANALYZE items")
        connection.execute("SELECT stis_reset()")
        connection.notices = []
        connection.add_notice_handler(lambda notice: connection.notices.append(notice.message_primary))
        yield connection


@pytest.fixture
def log_in(cluster, database, db):
    """Connects as a role without privileges, which it creates."""
    connections = []

    def connect(role):
        if not db.execute("SELECT FROM pg_roles WHERE rolname = %s", [role]).rowcount:
            db.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{cluster.password}'")
        db.execute(f"GRANT ALL ON SCHEMA public TO {role}")
        connections.append(cluster.connect(database, role))
        return connections[-1]

    yield connect
    for connection in connections:
        connection.close()


@pytest.fixture
def own_cluster():
    """For tests that restart or crash the server. Its database `postgres` has stis and `items`."""
    with private_cluster({}) as running:
        running.psql("postgres", f"CREATE EXTENSION stis; {ITEMS}; VACUUM ANALYZE items; SELECT stis_reset()")
        yield running


@pytest.fixture
def tuned(cluster, database, db):
    """`db`, with a worker that looks ten times a second. When a test fails, its history is shown."""
    configure(db, naptime="100ms")
    yield db
    with cluster.connect(database) as connection, suppress(psycopg.Error):
        for row in connection.execute(
            "SELECT at::time::text, action, index_name, definition, reason FROM stis_history"
        ):
            print(*row)
        print(value(connection, "SELECT to_json(s) FROM stis_status s"))


@pytest.fixture
def send(cluster, database, tuned):
    """Starts two clients on a mix of statements, and returns them. None of their statements may fail."""
    started = []
    with ExitStack() as stack:

        def start(*statements, **options):
            started.append(stack.enter_context(Clients(cluster, database, evenly(statements), **options)))
            return started[-1]

        yield start
    assert not [error for clients in started for error in clients.errors]
