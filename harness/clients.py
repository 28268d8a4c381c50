"""Concurrent clients that keep sending a weighted mix of statements."""

import random
from collections.abc import Mapping
from threading import Event, Thread
from types import TracebackType

import psycopg

from harness.cluster import Cluster

Mix = Mapping[str, float]


class Clients:
    """Set `mix` at any time. A lost connection is made again; every error is kept in `errors`."""

    def __init__(self, cluster: Cluster, database: str, mix: Mix, count: int = 2, pause: float = 0.004) -> None:
        self.mix = mix
        self.errors: list[psycopg.Error] = []
        self._done = Event()
        self._threads = [
            Thread(target=self._send, args=(cluster, database, pause, n), daemon=True) for n in range(count)
        ]

    def __enter__(self) -> "Clients":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind: type | None, fault: BaseException | None, trace: TracebackType | None) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join(timeout=120)
            if thread.is_alive():
                raise TimeoutError("a client's statement does not end")

    def _send(self, cluster: Cluster, database: str, pause: float, seed: int) -> None:
        dice, connection = random.Random(seed), None
        while not self._done.wait(pause):
            mix = self.mix
            try:
                if mix:
                    if connection is None or connection.closed:
                        connection = cluster.connect(database)
                    connection.execute(dice.choices(list(mix), list(mix.values()))[0])
            except psycopg.Error as error:
                self.errors.append(error)
        if connection:
            connection.close()
