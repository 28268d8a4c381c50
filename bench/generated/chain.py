"""Tables that are each a child of the one before, with a many-to-many link between two of them."""

import random
from itertools import pairwise

from bench.generated.analytic import SHAPES
from bench.generated.draws import log_integer, log_uniform, scaled
from bench.generated.schema import Schema
from bench.generated.tables import link, random_table, table_names
from bench.generated.workload import Workload


def chain(rng: random.Random, scale: float = 1.0) -> Schema:
    names, has_keys = table_names(rng), rng.random() < 0.5
    sizes = [log_uniform(rng, 300_000, 2_500_000)]
    for _ in range(rng.randint(3, 5)):
        sizes.insert(0, sizes[0] / log_uniform(rng, 3, 25))
    levels = [random_table(rng, names.pop(), scaled(it, scale), has_keys) for it in sizes]
    links = [link(rng, child, parent) for parent, child in pairwise(levels)]
    pair_count = scaled(log_integer(rng, 100_000, min(500_000, sizes[-1])), scale)
    pairs = random_table(rng, names.pop(), pair_count, has_keys, widest=60)
    links += [link(rng, pairs, rng.choice(levels[-2:])), link(rng, pairs, rng.choice(levels[:-2]))]
    return Workload(rng, [*levels, pairs], links).schema(SHAPES)
