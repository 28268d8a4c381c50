"""What a family produces."""

import random
from collections.abc import Callable
from dataclasses import dataclass

# Each call draws new constants for the same piece of SQL.
Template = Callable[[random.Random], str]


@dataclass(frozen=True)
class Schema:
    # This is a script for psql, to run in an empty database.
    setup: str
    # These are candidates, good and mediocre. The setup builds none of them.
    indexes: list[str]
    templates: list[Template]
