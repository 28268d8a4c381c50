"""Throw-away PostgreSQL clusters that run this checkout's stis and touch no installed server."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

ROOT = Path(__file__).resolve().parent.parent
PG_CONFIG = os.environ.get("PG_CONFIG", "pg_config")
# The server refuses to run as root.
SERVER_USER = "nobody" if os.geteuid() == 0 else None
SERVER_ENVIRONMENT = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8"}

# With STIS_OBSERVED=1 every cluster also loads two extensions that look at each plan, though none is logged.
IS_OBSERVED = os.environ.get("STIS_OBSERVED") == "1"
OBSERVERS: dict[str, object] = {
    "auto_explain.log_min_duration": 0,
    "auto_explain.log_analyze": "on",
    "auto_explain.log_timing": "off",
    "auto_explain.log_verbose": "on",
    "auto_explain.log_nested_statements": "on",
    "auto_explain.log_level": "debug5",
    "pg_stat_statements.track": "all",
}

Connection = psycopg.Connection[tuple[Any, ...]]
# Puts a server with stis under a prefix, and returns its folder of programs.
Install = Callable[[Path], Path]


def installed_path(option: str, pg_config: str = PG_CONFIG) -> Path:
    return Path(subprocess.check_output([pg_config, option], text=True).strip())


def mirror_server(prefix: Path, pg_config: str = PG_CONFIG) -> Path:
    """Mirror the server's installation under `prefix`, without stis, and return the folder of programs.

    The server finds its libraries relative to its own program, so that one is copied and the rest are links.
    """
    programs, libraries, data = (installed_path(it, pg_config) for it in ["--bindir", "--pkglibdir", "--sharedir"])
    skipped = shutil.ignore_patterns("stis*", "bitcode")
    shutil.copytree(programs, f"{prefix}{programs}")
    for folder in libraries, data:
        shutil.copytree(folder, f"{prefix}{folder}", copy_function=os.symlink, ignore=skipped, dirs_exist_ok=True)
    return Path(f"{prefix}{programs}")


def install_privately(prefix: Path, pg_config: str = PG_CONFIG) -> Path:
    """As `mirror_server`, with this checkout's stis. conda-forge's builds cannot be moved, so it goes into them."""
    programs = installed_path("--bindir", pg_config)
    programs, root = (programs, "") if is_only_for_tests(programs) else (mirror_server(prefix, pg_config), str(prefix))
    make = ["make", "--silent", "-C", str(ROOT), "install", f"DESTDIR={root}", f"PG_CONFIG={pg_config}"]
    subprocess.run(make, check=True)
    return programs


def is_only_for_tests(programs: Path) -> bool:
    return (programs.parent / "for-stis-tests").exists()


def child_processes(pid: int) -> list[int]:
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Cluster:
    def __init__(self, folder: Path, primary: "Cluster | None" = None, install: Install = install_privately) -> None:
        """With `primary`, a streaming standby of it."""
        self.programs: Path = primary.programs if primary else install(folder / "install")
        # Links are passed over, so the installed files keep their modes.
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        self.home = folder / "cluster"
        self.data, self.log = self.home / "data", self.home / "server.log"
        self.port = free_port()
        self.password: str = primary.password if primary else secrets.token_hex()
        self.home.mkdir(mode=0o700)
        (self.home / "password").write_text(self.password)
        if SERVER_USER:
            subprocess.run(["chown", "-R", SERVER_USER, self.home], check=True)
        if primary:
            source = f"host=127.0.0.1 port={primary.port} user=postgres password={self.password}"
            self.as_server([self.programs / "pg_basebackup", "-d", source, "-D", self.data, "-RN", "-c", "fast"])
            return
        options = ["--username=postgres", "--auth=scram-sha-256", "--pwfile=password", "--locale=C.UTF-8", "--no-sync"]
        # From 18 they are on by default, and pg_upgrade needs both sides alike.
        options += ["--no-data-checksums"] * (
            "--no-data-checksums" in self.as_server([self.programs / "initdb", "--help"])
        )
        self.as_server([self.programs / "initdb", *options, self.data])
        with (self.data / "postgresql.conf").open("a") as configuration:
            configuration.write("include 'harness.conf'\n")

    def as_server(self, command: list[Path | str], text: str = "", check: bool = True) -> str:
        done = subprocess.run(
            command, input=text, text=True, capture_output=True, user=SERVER_USER, cwd=self.home, env=SERVER_ENVIRONMENT
        )
        if check and done.returncode:
            log = self.read_log()[-2000:] if self.log.exists() else ""
            raise RuntimeError(f"{command[0]} failed:\n{log}{done.stdout}{done.stderr}")
        return done.stdout + done.stderr

    def read_log(self) -> str:
        """Each database writes to it in its own encoding."""
        return self.log.read_text(errors="replace")

    def start(self, settings: Mapping[str, object], prelude: str = "") -> None:
        """`prelude` is Python that runs in the postmaster's process before the server does."""
        own = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": "", "fsync": "off"}
        everything = {"shared_preload_libraries": "stis", **own, **settings}
        if IS_OBSERVED:
            everything = OBSERVERS | everything
            libraries = [everything["shared_preload_libraries"], "auto_explain", "pg_stat_statements"]
            everything["shared_preload_libraries"] = ",".join(str(it) for it in libraries if it)
        (self.data / "harness.conf").write_text("".join(f"{name} = '{value}'\n" for name, value in everything.items()))
        (self.data / "harness.conf").chmod(0o644)
        server = self.programs / "postgres"
        if prelude:
            script = f"#!/usr/bin/python3\nimport os, sys\n{prelude}\nos.execv('{server}', ['{server}', *sys.argv[1:]])"
            server = self.home / "postgres"
            server.write_text(script)
            server.chmod(0o755)
        self.as_server([self.programs / "pg_ctl", "start", "--wait", "-p", server, "-D", self.data, "-l", self.log])

    def has_crashed(self) -> bool:
        return "terminated by signal" in self.read_log()

    def stop(self, mode: str = "fast") -> None:
        self.as_server([self.programs / "pg_ctl", "stop", "-m", mode, "-D", self.data], check=False)

    def restart(self, settings: Mapping[str, object], prelude: str = "") -> None:
        self.stop()
        self.start(settings, prelude)

    @property
    def pid(self) -> int:
        return int((self.data / "postmaster.pid").read_text().split()[0])

    @property
    def environment(self) -> dict[str, str]:
        """For client programs. None of the user's own PG* variables may send them elsewhere."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        own = {"PGHOST": "127.0.0.1", "PGPORT": str(self.port), "PGUSER": "postgres", "PGPASSWORD": self.password}
        return inherited | own

    def connect(self, database: str = "postgres", user: str = "postgres") -> Connection:
        return psycopg.connect(
            host="127.0.0.1",
            hostaddr="127.0.0.1",
            port=self.port,
            user=user,
            password=self.password,
            dbname=database,
            autocommit=True,
            prepare_threshold=None,
            client_encoding="UTF8",
        )

    def wait_until_ready(self) -> None:
        for _ in range(600):
            try:
                return self.connect().close()
            except psycopg.OperationalError:
                time.sleep(0.1)
        raise TimeoutError("the server did not come back")

    def client(self, program: str, *arguments: Path | str, text: str = "") -> str:
        command = [self.programs / program, *arguments]
        done = subprocess.run(command, input=text, text=True, capture_output=True, env=self.environment)
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr}")
        return done.stdout

    def psql(self, database: str, script: str, *options: str) -> str:
        return self.client("psql", "-XqAt", "-v", "ON_ERROR_STOP=1", *options, "-d", database, text=script)

    @contextmanager
    def database(self, template: str = "template0", options: str = "") -> Iterator[str]:
        name = f"scratch_{secrets.token_hex(4)}"
        create = sql.SQL("CREATE DATABASE {} TEMPLATE {} STRATEGY FILE_COPY {}")
        with self.connect() as admin:
            admin.execute(create.format(sql.Identifier(name), sql.Identifier(template), sql.SQL(options)))
        try:
            yield name
        finally:
            with self.connect() as admin:
                admin.execute(sql.SQL("DROP DATABASE {} WITH (FORCE)").format(sql.Identifier(name)))


@contextmanager
def private_cluster(
    settings: Mapping[str, object], primary: Cluster | None = None, install: Install = install_privately
) -> Iterator[Cluster]:
    """A running cluster on a free loopback port. It is stopped and removed however the program ends."""
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="stis-") as folder:
        os.chmod(folder, 0o711)
        cluster = Cluster(Path(folder), primary, install)
        try:
            cluster.start(settings)
            yield cluster
        finally:
            cluster.stop("immediate")
