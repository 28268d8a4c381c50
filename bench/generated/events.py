"""An append-only log in time order, with documents, arrays and messages to search."""

import random
from itertools import product

from bench.generated import analytic, oltp
from bench.generated.columns import Column
from bench.generated.draws import any_order, any_skew, ascending, log_integer, scaled, scattered
from bench.generated.schema import Schema, Template
from bench.generated.tables import link, random_table, table_names
from bench.generated.workload import Workload

SYLLABLES = ["".join(it) for it in product("bdfgklmnprstvz", "aeiou")]


class Log(Workload):
    def __init__(self, rng: random.Random, scale: float) -> None:
        names, rows = table_names(rng), scaled(log_integer(rng, 200_000, 400_000), scale)
        self.log = log = random_table(rng, names.pop(), rows, rng.random() < 0.5, widest=120)
        sources = [
            random_table(rng, names.pop(), scaled(log_integer(rng, 200, 50_000), scale), has_key=True)
            for _ in range(rng.randint(1, 3))
        ]
        super().__init__(rng, [log, *sources], [link(rng, log, it) for it in sources])
        self.time = log.add(Column(f"{log.name}_at", "timestamptz", rows, ascending(rows)))
        log.attributes.append(self.time)
        if rng.random() < 0.35:
            count = rng.randint(3, 12)
            log.partitioning = self.time.name, [self.time.literal(rows * it // count) for it in range(1, count)]
            if log.primary_key:
                log.primary_key.append(self.time.name)

        self.document, self.tags, self.message = (f"{log.name}_{it}" for it in ["document", "tags", "message"])
        self.fields = [
            Column(name, "int4", log_integer(rng, 3, rows / 4), any_order(rng, rows), any_skew(rng))
            for name in rng.sample(["code", "device", "build", "route", "shard", "trial"], rng.randint(2, 5))
        ]
        pairs = ", ".join(f"'{it.name}', {it.expression()}" for it in self.fields)
        self.tag_count = log_integer(rng, 30, rows / 10)
        self.words = ["".join(rng.choices(SYLLABLES, k=rng.randint(3, 4))) for _ in range(log_integer(rng, 300, 3000))]
        # The cast to name, which has a fixed length, lets the server find an element without walking the array.
        vocabulary = f"('{{{','.join(self.words)}}}'::name[])"
        tags = [self.popular(self.tag_count) for _ in range(rng.randint(2, 5))]
        words = [f"{vocabulary}[1 + {self.popular(len(self.words))}]" for _ in range(rng.randint(3, 6))]
        log.expressions |= {
            self.document: f"jsonb_build_object({pairs})",
            self.tags: f"ARRAY[{', '.join(tags)}]",
            self.message: f"concat_ws(' ', {', '.join(words)}) COLLATE \"default\"",
        }
        # A stored vector is cheap to test, while a computed one needs an index on the expression.
        self.vector = f"to_tsvector('simple', {self.message})"
        self.is_vector_stored = rng.random() < 0.6
        if self.is_vector_stored:
            self.vector = f"{log.name}_vector"
            log.expressions[self.vector] = f"to_tsvector('simple', {log.expressions[self.message]})"

    def popular(self, count: int) -> str:
        """SQL for a number below `count`, most often a low one."""
        return f"floor(power({scattered(self.rng)}, 3) * {count})::int4"

    def band(self, count: int) -> range:
        """Numbers below `count` that are about as popular as each other, so that a template keeps its selectivity."""
        end = log_integer(self.rng, 4, count)
        return range(end // 2, end)

    def period(self, share: float) -> Template:
        self.candidates.btree(self.log, [self.time], weight=2)
        self.candidates.using("brin", self.log, self.time.name, weight=2)
        return lambda r: self.time.between(r, share)

    def search(self, test: Template) -> Template:
        """A statement that counts the matches, lists the latest, or sums up those of a period."""
        source, totals = f"FROM {self.log.name} WHERE", self.aggregates(self.log)
        form = self.rng.choice(["total", "total", "latest", "period"])
        if form == "total":
            return lambda r: f"SELECT {totals} {source} {test(r)}"
        period = self.period(self.share(self.log) ** 0.3)
        if form == "latest":
            return lambda r: f"SELECT * {source} {test(r)} ORDER BY {self.time.name} DESC LIMIT 30"
        return lambda r: f"SELECT {totals} {source} {test(r)} AND {period(r)}"


def histogram(w: Log) -> Template:
    period, totals, unit = w.period(w.share(w.log)), w.aggregates(w.log), w.rng.choice(["hour", "day"])
    return lambda r: (
        f"SELECT date_trunc('{unit}', {w.time.name}), {totals} FROM {w.log.name} WHERE {period(r)} "
        "GROUP BY 1 ORDER BY 1 LIMIT 100"
    )


def containment(w: Log) -> Template:
    field = w.rng.choice(w.fields)
    w.candidates.using("gin", w.log, f"{w.document} jsonb_path_ops")
    w.candidates.using("gin", w.log, w.document, weight=2)
    return w.search(lambda r: f"{w.document} @> '{{\"{field.name}\": {field.row_value(r)}}}'")


def field_equals(w: Log) -> Template:
    field = w.rng.choice(w.fields)
    value = f"({w.document} ->> '{field.name}')"
    w.candidates.offer(w.log, f"({value})", microseconds=2, weight=5)
    return w.search(lambda r: f"{value} = '{field.row_value(r)}'")


def tagged(w: Log) -> Template:
    band = w.band(w.tag_count)
    operator, count = w.rng.choice([("@>", 1), ("&&", 2), ("&&", 5)])
    w.candidates.using("gin", w.log, w.tags)
    return w.search(lambda r: f"{w.tags} {operator} ARRAY{r.choices(band, k=count)}")


def substring(w: Log) -> Template:
    band, length = w.band(len(w.words)), w.rng.randint(4, 8)
    operator, start = w.rng.choice(["LIKE", "ILIKE"]), w.rng.choice(["%", "%", ""])
    w.candidates.using("gin", w.log, f"{w.message} gin_trgm_ops")
    if operator == "LIKE" and not start:
        w.candidates.offer(w.log, f"({w.message} text_pattern_ops)", microseconds=1.5, weight=5)
    return w.search(lambda r: f"{w.message} {operator} '{start}{w.words[r.choice(band)][:length]}%'")


def full_text(w: Log) -> Template:
    bands = w.rng.choice([[w.band(len(w.words))], [w.band(len(w.words)), range(4)]])
    operator = w.rng.choice([" & ", " | "])
    w.candidates.using("gin", w.log, w.vector)

    def test(r: random.Random) -> str:
        return f"{w.vector} @@ to_tsquery('simple', '{operator.join(w.words[r.choice(it)] for it in bands)}')"

    if w.is_vector_stored:
        return w.search(test)
    # Parsing every message takes too long, so a period bounds the work.
    period = w.period(w.rng.uniform(0.05, 0.3))
    return lambda r: f"SELECT count(*) FROM {w.log.name} WHERE {period(r)} AND {test(r)}"


def common_tags(w: Log) -> Template:
    period = w.period(w.share(w.log, 60_000))
    return lambda r: (
        f"SELECT tag, count(*) FROM {w.log.name}, unnest({w.tags}) tag WHERE {period(r)} "
        "GROUP BY 1 ORDER BY 2 DESC LIMIT 10"
    )


def last_of_each(w: Log) -> Template:
    reference, period = w.large_link().references[0], w.period(w.share(w.log))
    w.candidates.btree(w.log, [reference, w.time], weight=2)
    w.candidates.btree(w.log, [w.time, reference])
    return lambda r: (
        f"SELECT DISTINCT ON ({reference.name}) {reference.name}, {w.message} FROM {w.log.name} WHERE {period(r)} "
        f"ORDER BY {reference.name} DESC, {w.time.name} DESC LIMIT 100"
    )


SHAPES = [
    *[histogram, containment, tagged, substring, full_text] * 2,
    *[field_equals, common_tags, last_of_each, oltp.latest_children, oltp.filtered_page],
    *[analytic.scan, analytic.few_groups, analytic.count_distinct, analytic.window, analytic.not_exists],
]


def events(rng: random.Random, scale: float = 1.0) -> Schema:
    return Log(rng, scale).schema(SHAPES, ["pg_trgm"])
