\echo Use "CREATE EXTENSION stis" to load this file. \quit

-- The library reads arguments and writes columns by position: src/api/ must agree with this file.

CREATE FUNCTION stis_recommend(
    budget text DEFAULT NULL,
    queries text[] DEFAULT NULL,
    calls float8[] DEFAULT NULL,
    method text DEFAULT 'auto',
    time_limit interval DEFAULT NULL)
RETURNS TABLE (
    step int, action text, ddl text, table_name text, size_bytes bigint, time_saved float8, statements text[],
    reason text)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_recommend';
COMMENT ON FUNCTION stis_recommend IS 'Index advice, one row for each statement to run, in order. Changes nothing.';

CREATE FUNCTION stis_what_if(indexes text[] DEFAULT NULL, queries text[] DEFAULT NULL, hide regclass[] DEFAULT NULL)
RETURNS TABLE (
    query text, calls float8, cost_before float8, cost_after float8, ms_before float8, ms_after float8,
    indexes_used text[], skipped text)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_what_if';
COMMENT ON FUNCTION stis_what_if IS 'Each statement''s cost and predicted time with hypothetical or hidden indexes.';

CREATE FUNCTION stis_explain(query text, indexes text[] DEFAULT NULL, hide regclass[] DEFAULT NULL)
RETURNS SETOF text
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_explain';
COMMENT ON FUNCTION stis_explain IS 'The plan of a statement with hypothetical or hidden indexes.';

CREATE FUNCTION stis_train(
    budget text DEFAULT NULL, queries text[] DEFAULT NULL, calls float8[] DEFAULT NULL, measure boolean DEFAULT false)
RETURNS TABLE (
    device text, seconds float8, held_out bigint, cost_error float8, hit_f1 float8, timings bigint,
    latency_error float8, planner_latency_error float8)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_train';
COMMENT ON FUNCTION stis_train IS 'Trains the benefit network and the index policy, and waits for it. With measure, it builds indexes and runs statements.';
REVOKE ALL ON FUNCTION stis_train FROM PUBLIC;

CREATE FUNCTION stis_report(budget text DEFAULT NULL, time_limit interval DEFAULT '1 minute') RETURNS text
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_report';
COMMENT ON FUNCTION stis_report IS 'One HTML page of the traffic, the advice and the worker''s doings that the caller may see.';

CREATE FUNCTION stis_reset() RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_reset';
COMMENT ON FUNCTION stis_reset IS 'Forgets the traffic captured in this database.';
REVOKE ALL ON FUNCTION stis_reset FROM PUBLIC;

CREATE FUNCTION stis_workload()
RETURNS TABLE (
    statement_id bigint, role regrole, query text, calls bigint, total_ms float8, mean_ms float8,
    recent_calls float8, recent_ms float8, rows_written bigint, columns_updated text[], parameters text[])
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_workload';
COMMENT ON FUNCTION stis_workload IS 'The rows of the view stis_workload.';

CREATE VIEW stis_workload AS SELECT * FROM stis_workload();
COMMENT ON VIEW stis_workload IS 'Captured statements: the caller''s own, or all for pg_read_all_stats.';

CREATE FUNCTION stis_status()
RETURNS TABLE (
    mode text, worker text, worker_pid int, waiting_for text, drift float8, last_look timestamptz,
    last_review timestamptz, budget_bytes bigint, used_bytes bigint, capturing boolean, statements bigint,
    statements_expected bigint, statements_skipped bigint, samples_dropped bigint, statements_evicted bigint,
    model_trained_at timestamptz, model_timings bigint, model_corrects boolean, device text, training text)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_status';
COMMENT ON FUNCTION stis_status IS 'The row of the view stis_status, less the progress of a build.';

CREATE VIEW stis_status AS
SELECT status.*, pg_catalog.concat_ws(
    ', ', build.phase, 100::bigint * build.blocks_done / nullif(build.blocks_total, 0) OPERATOR(pg_catalog.||) '%'
) AS progress
FROM stis_status() status LEFT JOIN pg_catalog.pg_stat_progress_create_index build ON build.pid = status.worker_pid;
COMMENT ON VIEW stis_status IS 'What the worker is doing or waiting for, the drift, the budget, and what capture has lost.';

CREATE FUNCTION stis_apply() RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_apply';
COMMENT ON FUNCTION stis_apply IS 'Has the worker act on all captured traffic now, on the caller''s tables. Does not wait.';
REVOKE ALL ON FUNCTION stis_apply FROM PUBLIC;

CREATE FUNCTION stis_revert(index regclass) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_revert';
COMMENT ON FUNCTION stis_revert IS 'Has the worker drop one of its indexes, and not build it again soon. Does not wait.';

CREATE FUNCTION stis_keep(index regclass) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_keep';
COMMENT ON FUNCTION stis_keep IS 'Takes one of the worker''s indexes out of its hands.';

CREATE FUNCTION stis_approx(query text, confidence float8 DEFAULT 0.95)
RETURNS TABLE (groups jsonb, aggregate text, estimate float8, low float8, high float8, source text)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_approx';
COMMENT ON FUNCTION stis_approx IS 'Estimates COUNT, SUM and AVG over one table, each with an interval.';

CREATE FUNCTION stis_approx_train(rel regclass, columns text[] DEFAULT NULL, group_by text[] DEFAULT NULL)
RETURNS TABLE (
    table_name text, model_id int, device text, seconds float8, table_rows bigint, size_bytes bigint, coverage float8)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_approx_train';
COMMENT ON FUNCTION stis_approx_train IS 'Trains a model of these columns for stis_approx(), and waits for it.';

CREATE FUNCTION stis_approx_drop(rel regclass, model_id int DEFAULT NULL) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_approx_drop';
COMMENT ON FUNCTION stis_approx_drop IS 'Drops one of a table''s models on this server, or all.';

CREATE FUNCTION stis_approx_models()
RETURNS TABLE (
    table_name regclass, model_id int, columns text[], group_by text[], state text, trained_at timestamptz,
    table_rows bigint, size_bytes bigint, coverage float8, device text)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_approx_models';
COMMENT ON FUNCTION stis_approx_models IS 'The rows of the view stis_approx_models, less their age.';

CREATE VIEW stis_approx_models AS
SELECT *, pg_catalog.clock_timestamp() OPERATOR(pg_catalog.-) trained_at AS age FROM stis_approx_models();
COMMENT ON VIEW stis_approx_models IS 'The models of stis_approx() that the caller owns or may use.';

CREATE FUNCTION stis_send(channel text, payload bytea, class text DEFAULT 'default', urgency text DEFAULT 'normal')
RETURNS bigint
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_send';
COMMENT ON FUNCTION stis_send IS 'Queues an item when the transaction commits, and returns its id.';

CREATE FUNCTION stis_send_batch(channel text, payloads bytea[], class text DEFAULT 'default', urgency text DEFAULT 'normal')
RETURNS bigint[]
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_send_batch';
COMMENT ON FUNCTION stis_send_batch IS 'As stis_send(), for many items at once.';

-- A named type, because the server looks a function's own columns up anew for every call.
CREATE TYPE stis_item AS (id bigint, payload bytea, class text, level int, start int, upto int, size int, tries int);
COMMENT ON TYPE stis_item IS 'A queued item, or its bytes from start up to upto.';

CREATE FUNCTION stis_next(
    channel text, batch int DEFAULT 1, lease interval DEFAULT '1 minute', piece_bytes int DEFAULT NULL)
RETURNS SETOF stis_item ROWS 1
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_next';
COMMENT ON FUNCTION stis_next IS 'Leases the items that should cross the link next.';

CREATE FUNCTION stis_ack(id bigint, upto int DEFAULT NULL, channel text DEFAULT NULL) RETURNS boolean
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_ack';
COMMENT ON FUNCTION stis_ack IS 'Says that an item, or its piece, has arrived. False if that is no longer news.';

CREATE FUNCTION stis_ack_batch(ids bigint[], channel text DEFAULT NULL) RETURNS int
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_ack_batch';
COMMENT ON FUNCTION stis_ack_batch IS 'As stis_ack(), for many whole items. Returns how many it removed.';

CREATE FUNCTION stis_retry(id bigint, channel text DEFAULT NULL) RETURNS boolean
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_retry';
COMMENT ON FUNCTION stis_retry IS 'Ends an item''s lease, or queues again one that was set aside.';

CREATE FUNCTION stis_access(channel text, class text) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_access';
COMMENT ON FUNCTION stis_access IS 'Records that a class was accessed, which raises the level of its items.';

CREATE FUNCTION stis_drop_channel(channel text) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_drop_channel';
COMMENT ON FUNCTION stis_drop_channel IS 'Drops a channel with all its items.';

CREATE FUNCTION stis_train_channel(channel text)
RETURNS TABLE (in_force text, deliveries int, best_rule text, rule_wait interval, policy_wait interval)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_train_channel';
COMMENT ON FUNCTION stis_train_channel IS 'Trains a channel''s policy on its recorded deliveries, and waits for it.';

CREATE FUNCTION stis_queue()
RETURNS TABLE (
    channel text, level int, waiting bigint, leased bigint, set_aside bigint, bytes_left bigint, oldest interval,
    delivered bigint, mean_wait interval, longest_wait interval, in_force text)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_queue';
COMMENT ON FUNCTION stis_queue IS 'The rows of the view stis_queue.';

CREATE VIEW stis_queue AS SELECT * FROM stis_queue();
COMMENT ON VIEW stis_queue IS 'Backlog and waits by level, of the channels that the caller may use.';

CREATE FUNCTION stis_set_aside()
RETURNS TABLE (
    channel text, id bigint, payload bytea, class text, level int, sent_at timestamptz, delivered_bytes int, tries int)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_set_aside';
COMMENT ON FUNCTION stis_set_aside IS 'The rows of the view stis_set_aside.';

CREATE VIEW stis_set_aside AS SELECT * FROM stis_set_aside();
COMMENT ON VIEW stis_set_aside IS 'The queued items that have had all their tries.';

-- These tables hold names, since OIDs do not outlive a dump, and have no keys, so that a restore cannot collide with
-- what the worker has written meanwhile.

CREATE SCHEMA stis_internal;
COMMENT ON SCHEMA stis_internal IS 'The tables behind stis''s views.';

CREATE TABLE stis_internal.stis_ledger (
    index_name text NOT NULL,
    table_name text NOT NULL,
    table_shape text NOT NULL,
    family text NOT NULL,
    definition text NOT NULL,
    lead text,
    state text NOT NULL,
    started_at timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    ended_at timestamptz,
    predicted_speedup float8,
    measured_speedup float8,
    predicted_ms_per_hour float8,
    measured_ms_per_hour float8,
    scans bigint NOT NULL DEFAULT 0,
    scans_by_day jsonb NOT NULL DEFAULT '{}',
    last_used timestamptz,
    strikes int NOT NULL DEFAULT 0,
    barred_until timestamptz,
    action text,
    reason text,
    statement_ids bigint[],
    ms_before float8,
    ms_after float8);
CREATE INDEX ledger_by_name ON stis_internal.stis_ledger (index_name);
COMMENT ON TABLE stis_internal.stis_ledger IS 'Each index that the worker has built or begun, and its last decision about it.';
COMMENT ON COLUMN stis_internal.stis_ledger.table_shape IS 'A hash that tells an index lost in a migration from one that was dropped.';
COMMENT ON COLUMN stis_internal.stis_ledger.family IS 'The table as statements name it: for a partition, its parent.';
COMMENT ON COLUMN stis_internal.stis_ledger.lead IS 'The first key, which strikes count against.';
COMMENT ON COLUMN stis_internal.stis_ledger.state IS 'building, trial, active, dropping, kept or gone.';

CREATE TABLE stis_internal.stis_log (
    at timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    action text NOT NULL,
    table_name text NOT NULL,
    index_name text,
    definition text,
    reason text NOT NULL,
    ms_before float8,
    ms_after float8,
    predicted_speedup float8,
    measured_speedup float8,
    statement_ids bigint[]);
CREATE INDEX log_by_time ON stis_internal.stis_log (at);
COMMENT ON TABLE stis_internal.stis_log IS 'The rows of stis_history.';

CREATE TABLE stis_internal.stis_models (
    kind text NOT NULL,
    trained_at timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    device text NOT NULL,
    timings bigint NOT NULL,
    corrects boolean NOT NULL,
    model bytea NOT NULL);
COMMENT ON TABLE stis_internal.stis_models IS 'Trained weights, each with its format version and checksum.';

CREATE TABLE stis_internal.stis_approx_specs (
    id int NOT NULL,
    table_name text NOT NULL,
    columns text[] NOT NULL,
    group_by text[] NOT NULL);
COMMENT ON TABLE stis_internal.stis_approx_specs IS 'What each model of stis_approx() is of.';

-- Whoever runs pg_dump must be able to read them, so they hold no statement's text and no value.
GRANT USAGE ON SCHEMA stis_internal TO PUBLIC;
GRANT SELECT ON ALL TABLES IN SCHEMA stis_internal TO PUBLIC;
SELECT pg_catalog.pg_extension_config_dump('stis_internal.stis_models', '');
SELECT pg_catalog.pg_extension_config_dump('stis_internal.stis_ledger', '');
SELECT pg_catalog.pg_extension_config_dump('stis_internal.stis_log', '');
SELECT pg_catalog.pg_extension_config_dump('stis_internal.stis_approx_specs', '');

-- Or a publication for all tables would refuse their updates.
ALTER TABLE stis_internal.stis_ledger REPLICA IDENTITY FULL;
ALTER TABLE stis_internal.stis_log REPLICA IDENTITY FULL;
ALTER TABLE stis_internal.stis_models REPLICA IDENTITY FULL;
ALTER TABLE stis_internal.stis_approx_specs REPLICA IDENTITY FULL;

-- Unlogged, so that its real rows are never published. After a crash its models could not be used anyway.
CREATE UNLOGGED TABLE stis_internal.stis_approx_data (
    id int NOT NULL,
    rel oid NOT NULL,
    trained_at timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    device text NOT NULL,
    model bytea NOT NULL);
ALTER TABLE stis_internal.stis_approx_data ALTER model SET STORAGE EXTERNAL;
COMMENT ON TABLE stis_internal.stis_approx_data IS 'Those models. They hold real rows, so they are neither readable nor dumped.';
-- Without a policy, against default privileges, pg_read_all_data and pg_write_all_data.
ALTER TABLE stis_internal.stis_approx_data ENABLE ROW LEVEL SECURITY;

-- The channels are ordinary tables, not part of the extension: they are dumped whole, and hold back DROP EXTENSION.
CREATE SCHEMA stis_channel;
COMMENT ON SCHEMA stis_channel IS 'A table for each channel of stis_send().';
GRANT USAGE ON SCHEMA stis_channel TO PUBLIC;

-- src/queue/row.rs must agree with this.
CREATE TABLE stis_internal.stis_channel_template (
    id bigint NOT NULL,
    shelf bigint NOT NULL,
    sent_at timestamptz NOT NULL,
    leased_at timestamptz,
    leased_until timestamptz,
    seconds float8,
    accesses float8,
    delivered int,
    piece_bytes int,
    tries int,
    level int,
    class text,
    payload bytea);
-- Not compressed, so that a piece can be read alone.
ALTER TABLE stis_internal.stis_channel_template ALTER payload SET STORAGE EXTERNAL;
COMMENT ON TABLE stis_internal.stis_channel_template IS 'The columns of a channel, in format version 1. It stays empty.';

CREATE SEQUENCE stis_internal.stis_item_ids;
COMMENT ON SEQUENCE stis_internal.stis_item_ids IS 'The ids of queued items.';
GRANT SELECT ON SEQUENCE stis_internal.stis_item_ids TO PUBLIC;
SELECT pg_catalog.pg_extension_config_dump('stis_internal.stis_item_ids', '');

-- A coordinator calls these two on a shard, without knowing the schema that stis is in there.
CREATE FUNCTION stis_internal.stis_approx_part(query text, time_zone text, date_style text)
RETURNS TABLE (groups text, source text, numbers float8[])
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_approx_part';
COMMENT ON FUNCTION stis_internal.stis_approx_part IS 'As stis_approx(), in a form that adds up over shards.';

CREATE FUNCTION stis_internal.stis_approx_train_part(rel regclass, columns text[], group_by text[])
RETURNS TABLE (
    table_name text, model_id int, device text, seconds float8, table_rows bigint, size_bytes bigint, coverage float8)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_approx_train';
COMMENT ON FUNCTION stis_internal.stis_approx_train_part IS 'As stis_approx_train().';

CREATE SCHEMA stis_standby;
COMMENT ON SCHEMA stis_standby IS 'A foreign table for each server that stis_add_standby() has named.';

CREATE FUNCTION stis_add_standby(server text) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_add_standby';
COMMENT ON FUNCTION stis_add_standby IS 'Has the worker take in the traffic of the standby behind this postgres_fdw server.';

CREATE FUNCTION stis_remove_standby(server text) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_remove_standby';
COMMENT ON FUNCTION stis_remove_standby IS 'Undoes stis_add_standby().';

CREATE FUNCTION stis_internal.stis_standby_news() RETURNS bytea
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_standby_news';
COMMENT ON FUNCTION stis_internal.stis_standby_news IS 'All captured traffic and the use of indexes, for the primary.';
REVOKE ALL ON FUNCTION stis_internal.stis_standby_news FROM PUBLIC;

CREATE VIEW stis_internal.stis_node_status AS SELECT * FROM stis_status;
COMMENT ON VIEW stis_internal.stis_node_status IS 'As stis_status, under a name that other servers know.';
GRANT SELECT ON stis_internal.stis_node_status TO PUBLIC;

CREATE FUNCTION stis_internal.stis_node_advice(budget text)
RETURNS TABLE (
    step int, action text, ddl text, table_name text, size_bytes bigint, time_saved float8, statements text[],
    reason text)
BEGIN ATOMIC SELECT * FROM stis_recommend(budget); END;
COMMENT ON FUNCTION stis_internal.stis_node_advice IS 'As stis_recommend(), under a name that other servers know.';

CREATE FUNCTION stis_internal.stis_ask_status() RETURNS TABLE (node text, kind text, error text, answer jsonb)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_ask_status';
COMMENT ON FUNCTION stis_internal.stis_ask_status IS 'The status of each standby and shard, or why there is none.';

CREATE FUNCTION stis_internal.stis_ask_advice(budget text) RETURNS TABLE (node text, kind text, error text, answer jsonb)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_ask_advice';
COMMENT ON FUNCTION stis_internal.stis_ask_advice IS 'The advice of each shard, or why there is none.';

CREATE VIEW stis_nodes AS
SELECT NULL::text AS node, 'local'::text AS kind, NULL::text AS error, * FROM stis_status
UNION ALL
SELECT node, kind, error, status.*
FROM stis_internal.stis_ask_status(), pg_catalog.jsonb_to_record(answer) status (
    mode text, worker text, worker_pid int, waiting_for text, drift float8, last_look timestamptz,
    last_review timestamptz, budget_bytes bigint, used_bytes bigint, capturing boolean, statements bigint,
    statements_expected bigint, statements_skipped bigint, samples_dropped bigint, statements_evicted bigint,
    model_trained_at timestamptz, model_timings bigint, model_corrects boolean, device text, training text,
    progress text);
COMMENT ON VIEW stis_nodes IS 'As stis_status, for this server and each of its standbys and shards.';

CREATE FUNCTION stis_recommend_all(budget text DEFAULT NULL)
RETURNS TABLE (
    node text, error text,
    step int, action text, ddl text, table_name text, size_bytes bigint, time_saved float8, statements text[],
    reason text)
BEGIN ATOMIC
    SELECT NULL::text, NULL::text, * FROM stis_recommend(budget)
    UNION ALL
    SELECT asked.node, asked.error, advice.*
    FROM stis_internal.stis_ask_advice(budget) asked, pg_catalog.jsonb_to_record(asked.answer) advice (
        step int, action text, ddl text, table_name text, size_bytes bigint, time_saved float8, statements text[],
        reason text);
END;
COMMENT ON FUNCTION stis_recommend_all IS 'As stis_recommend(), for this server and each of its shards.';

CREATE VIEW stis_history AS
SELECT at, action, table_name, index_name, definition, reason, ms_before, ms_after, predicted_speedup,
       measured_speedup, statement_ids
FROM stis_internal.stis_log
ORDER BY at;
COMMENT ON VIEW stis_history IS 'The worker''s last 10,000 decisions, each with its reason.';

CREATE VIEW stis_indexes AS
SELECT index_name, table_name, definition, state,
       pg_catalog.pg_relation_size(x.oid::pg_catalog.regclass) AS size_bytes, started_at AS created_at,
       predicted_speedup, measured_speedup, predicted_ms_per_hour, measured_ms_per_hour, scans, last_used, scans_by_day
FROM stis_internal.stis_ledger
JOIN (pg_catalog.pg_class x JOIN pg_catalog.pg_namespace n ON n.oid = x.relnamespace)
  ON x.relkind = 'i' AND index_name = pg_catalog.concat(
      pg_catalog.quote_ident(n.nspname::text), '.', pg_catalog.quote_ident(x.relname::text))
WHERE state <> 'gone'
ORDER BY started_at;
COMMENT ON VIEW stis_indexes IS 'The indexes that the worker built: size, use, and predicted against measured gain.';

GRANT SELECT ON stis_workload, stis_status, stis_history, stis_indexes, stis_approx_models, stis_queue, stis_set_aside,
    stis_nodes TO PUBLIC;
