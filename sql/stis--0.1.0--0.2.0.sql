\echo Use "ALTER EXTENSION stis UPDATE" to load this file. \quit

-- A publication for all tables takes every ordinary table, and halts a subscriber that lacks one. So stis keeps its rows
-- in materialized views, which are logged and yet never published. src/pg/store.rs reads and writes them.

CREATE FUNCTION stis_internal.stis_stored_rows(store text) RETURNS SETOF record
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'stis_stored_rows';
COMMENT ON FUNCTION stis_internal.stis_stored_rows IS 'The rows of one of stis''s materialized views. Each is defined by this, so that REFRESH loses nothing.';

CREATE FUNCTION stis_internal.stis_change_row() RETURNS trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_change_row';
COMMENT ON FUNCTION stis_internal.stis_change_row IS 'Carries a change to a view over to the materialized view behind it.';

CREATE FUNCTION stis_internal.stis_restore_row() RETURNS trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_restore_row';
COMMENT ON FUNCTION stis_internal.stis_restore_row IS 'Puts a row of stis_dump back in its materialized view.';
REVOKE ALL ON FUNCTION stis_internal.stis_change_row, stis_internal.stis_restore_row FROM PUBLIC;

CREATE MATERIALIZED VIEW stis_internal.stis_ledger_rows WITH (vacuum_truncate = off) AS
SELECT * FROM stis_internal.stis_stored_rows('stis_internal.stis_ledger_rows') AS (
    index_name text, table_name text, table_shape text, family text, definition text, lead text, state text,
    started_at timestamptz, ended_at timestamptz, predicted_speedup float8, measured_speedup float8,
    predicted_ms_per_hour float8, measured_ms_per_hour float8, scans bigint, scans_by_day jsonb, last_used timestamptz,
    strikes int, barred_until timestamptz, action text, reason text, statement_ids bigint[], ms_before float8,
    ms_after float8);
CREATE MATERIALIZED VIEW stis_internal.stis_log_rows WITH (vacuum_truncate = off) AS
SELECT * FROM stis_internal.stis_stored_rows('stis_internal.stis_log_rows') AS (
    at timestamptz, action text, table_name text, index_name text, definition text, reason text, ms_before float8,
    ms_after float8, predicted_speedup float8, measured_speedup float8, statement_ids bigint[]);
CREATE MATERIALIZED VIEW stis_internal.stis_models_rows WITH (vacuum_truncate = off) AS
SELECT * FROM stis_internal.stis_stored_rows('stis_internal.stis_models_rows') AS (
    kind text, trained_at timestamptz, device text, timings bigint, corrects boolean, model bytea);
CREATE MATERIALIZED VIEW stis_internal.stis_approx_specs_rows WITH (vacuum_truncate = off) AS
SELECT * FROM stis_internal.stis_stored_rows('stis_internal.stis_approx_specs_rows') AS (
    id int, table_name text, columns text[], group_by text[]);
COMMENT ON MATERIALIZED VIEW stis_internal.stis_ledger_rows IS 'The rows of stis_ledger.';
COMMENT ON MATERIALIZED VIEW stis_internal.stis_log_rows IS 'The rows of stis_log.';
COMMENT ON MATERIALIZED VIEW stis_internal.stis_models_rows IS 'The rows of stis_models.';
COMMENT ON MATERIALIZED VIEW stis_internal.stis_approx_specs_rows IS 'The rows of stis_approx_specs.';

-- Views take the tables' names, and can be written as they were. A dump of 0.1.0 is restored through them.

ALTER TABLE stis_internal.stis_ledger RENAME TO old_ledger;
ALTER TABLE stis_internal.stis_log RENAME TO old_log;
ALTER TABLE stis_internal.stis_models RENAME TO old_models;
ALTER TABLE stis_internal.stis_approx_specs RENAME TO old_approx_specs;

-- Capture knows the first two by their aliases.
CREATE VIEW stis_internal.stis_ledger AS SELECT *, ctid FROM stis_internal.stis_ledger_rows stis_ledger;
CREATE VIEW stis_internal.stis_log AS SELECT *, ctid FROM stis_internal.stis_log_rows stis_log;
CREATE VIEW stis_internal.stis_models AS SELECT *, ctid, xmin FROM stis_internal.stis_models_rows;
CREATE VIEW stis_internal.stis_approx_specs AS SELECT *, ctid FROM stis_internal.stis_approx_specs_rows;
COMMENT ON VIEW stis_internal.stis_ledger IS 'Each index that the worker has built or begun, and its last decision about it.';
COMMENT ON COLUMN stis_internal.stis_ledger.table_shape IS 'A hash that tells an index lost in a migration from one that was dropped.';
COMMENT ON COLUMN stis_internal.stis_ledger.family IS 'The table as statements name it: for a partition, its parent.';
COMMENT ON COLUMN stis_internal.stis_ledger.lead IS 'The first key, which strikes count against.';
COMMENT ON COLUMN stis_internal.stis_ledger.state IS 'building, trial, active, dropping, kept or gone.';
COMMENT ON COLUMN stis_internal.stis_ledger.ended_at IS 'When its end was put in the history.';
COMMENT ON VIEW stis_internal.stis_log IS 'The rows of stis_history.';
COMMENT ON VIEW stis_internal.stis_models IS 'Trained weights, each with its format version and checksum.';
COMMENT ON VIEW stis_internal.stis_approx_specs IS 'What each model of stis_approx() is of.';

ALTER VIEW stis_internal.stis_ledger ALTER started_at SET DEFAULT pg_catalog.clock_timestamp(),
    ALTER scans SET DEFAULT 0, ALTER scans_by_day SET DEFAULT '{}', ALTER strikes SET DEFAULT 0;
ALTER VIEW stis_internal.stis_log ALTER at SET DEFAULT pg_catalog.clock_timestamp();
ALTER VIEW stis_internal.stis_models ALTER trained_at SET DEFAULT pg_catalog.clock_timestamp();

CREATE TRIGGER store INSTEAD OF INSERT OR UPDATE OR DELETE ON stis_internal.stis_ledger
FOR EACH ROW EXECUTE FUNCTION stis_internal.stis_change_row();
CREATE TRIGGER store INSTEAD OF INSERT OR UPDATE OR DELETE ON stis_internal.stis_log
FOR EACH ROW EXECUTE FUNCTION stis_internal.stis_change_row();
CREATE TRIGGER store INSTEAD OF INSERT OR UPDATE OR DELETE ON stis_internal.stis_models
FOR EACH ROW EXECUTE FUNCTION stis_internal.stis_change_row();
CREATE TRIGGER store INSTEAD OF INSERT OR UPDATE OR DELETE ON stis_internal.stis_approx_specs
FOR EACH ROW EXECUTE FUNCTION stis_internal.stis_change_row();

-- The replica role would skip those triggers. The server puts the setting back after this script.
SET LOCAL session_replication_role = origin;
INSERT INTO stis_internal.stis_ledger TABLE stis_internal.old_ledger;
INSERT INTO stis_internal.stis_log TABLE stis_internal.old_log;
INSERT INTO stis_internal.stis_models TABLE stis_internal.old_models;
INSERT INTO stis_internal.stis_approx_specs TABLE stis_internal.old_approx_specs;

CREATE OR REPLACE VIEW stis_history AS
SELECT at, action, table_name, index_name, definition, reason, ms_before, ms_after, predicted_speedup,
       measured_speedup, statement_ids
FROM stis_internal.stis_log
ORDER BY at;

CREATE OR REPLACE VIEW stis_indexes AS
SELECT index_name, table_name, definition, state,
       pg_catalog.pg_relation_size(x.oid::pg_catalog.regclass) AS size_bytes, started_at AS created_at,
       predicted_speedup, measured_speedup, predicted_ms_per_hour, measured_ms_per_hour, scans, last_used, scans_by_day
FROM stis_internal.stis_ledger
JOIN (pg_catalog.pg_class x JOIN pg_catalog.pg_namespace n ON n.oid = x.relnamespace)
  ON x.relkind = 'i' AND index_name = pg_catalog.concat(
      pg_catalog.quote_ident(n.nspname::text), '.', pg_catalog.quote_ident(x.relname::text))
WHERE state <> 'gone'
ORDER BY started_at;

-- This takes them off the extension's list of tables to dump, too.
ALTER EXTENSION stis DROP TABLE stis_internal.old_ledger;
ALTER EXTENSION stis DROP TABLE stis_internal.old_log;
ALTER EXTENSION stis DROP TABLE stis_internal.old_models;
ALTER EXTENSION stis DROP TABLE stis_internal.old_approx_specs;
DROP TABLE stis_internal.old_ledger, stis_internal.old_log, stis_internal.old_models, stis_internal.old_approx_specs;
CREATE INDEX ledger_by_name ON stis_internal.stis_ledger_rows (index_name);
CREATE INDEX log_by_time ON stis_internal.stis_log_rows (at);

ALTER TABLE stis_internal.stis_channel_template SET UNLOGGED;

-- pg_dump takes rows only from an ordinary table, and on a standby only from a logged one. This one stays empty: its
-- filter adds the stored rows to a dump, and its trigger puts them back. It gets an OID from below those of users'
-- objects, which is what keeps the tables of information_schema out of publications too.

CREATE FUNCTION stis_internal.make_dump_table() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'stis_make_dump_table';
SELECT stis_internal.make_dump_table();
DROP FUNCTION stis_internal.make_dump_table;

ALTER TABLE stis_internal.stis_dump ADD version int, ADD store text COLLATE "C", ADD content text COLLATE "C";
COMMENT ON TABLE stis_internal.stis_dump IS 'Carries the rows of stis''s materialized views through a dump. It stays empty.';
CREATE TRIGGER restore BEFORE INSERT ON stis_internal.stis_dump
FOR EACH ROW EXECUTE FUNCTION stis_internal.stis_restore_row();
ALTER TABLE stis_internal.stis_dump ENABLE ALWAYS TRIGGER restore;

CREATE FUNCTION stis_internal.stis_dumped_rows(store text) RETURNS SETOF text
LANGUAGE sql STABLE STRICT AS 'SELECT stis_internal.stis_stored_rows(store)::pg_catalog.text';
COMMENT ON FUNCTION stis_internal.stis_dumped_rows IS 'The rows of one of stis''s materialized views as text, so that one query can read stores with different columns.';

-- A model that the role may not read is left out, and is trained again. A channel that it may not read is an error.
SELECT pg_catalog.pg_extension_config_dump('stis_internal.stis_dump', $$
    UNION ALL SELECT 1, store, stis_internal.stis_dumped_rows(store) FROM (
        SELECT c.oid::pg_catalog.regclass::pg_catalog.text
        FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relkind = 'm' AND (
            n.nspname = 'stis_channel' OR n.nspname = 'stis_internal' AND pg_catalog.has_table_privilege(c.oid, 'SELECT'))
        ORDER BY 1) stores (store)$$);

-- The index model has checksums of candidate indexes, against which their constants could be guessed.
GRANT SELECT ON stis_internal.stis_dump, stis_internal.stis_ledger, stis_internal.stis_ledger_rows, stis_internal.stis_log,
    stis_internal.stis_log_rows, stis_internal.stis_approx_specs, stis_internal.stis_approx_specs_rows TO PUBLIC;
REVOKE ALL ON stis_internal.stis_models, stis_internal.stis_models_rows FROM PUBLIC;
GRANT SELECT ON stis_internal.stis_models, stis_internal.stis_models_rows TO pg_database_owner, pg_read_all_stats;

-- The database's owner can restore a dump, and owns the channels.
GRANT INSERT ON stis_internal.stis_dump, stis_internal.stis_ledger, stis_internal.stis_ledger_rows, stis_internal.stis_log,
    stis_internal.stis_log_rows, stis_internal.stis_models, stis_internal.stis_models_rows,
    stis_internal.stis_approx_specs, stis_internal.stis_approx_specs_rows TO pg_database_owner;
GRANT UPDATE ON SEQUENCE stis_internal.stis_item_ids TO pg_database_owner;
ALTER SCHEMA stis_channel OWNER TO pg_database_owner;
-- Again, so that a dump takes the rights under the new owner for the extension's own.
GRANT USAGE ON SCHEMA stis_channel TO PUBLIC;

CREATE FUNCTION stis_internal.hand_over_channels() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'stis_hand_over_channels';
SELECT stis_internal.hand_over_channels();
DROP FUNCTION stis_internal.hand_over_channels;

CREATE FUNCTION stis_internal.stis_make_way() RETURNS event_trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_make_way';
COMMENT ON FUNCTION stis_internal.stis_make_way IS 'Drops the automatic indexes that the statement could not carry over.';
REVOKE ALL ON FUNCTION stis_internal.stis_make_way FROM PUBLIC;

-- Event triggers fire in the order of their names. This one comes last, so another can refuse before it takes a lock.
CREATE EVENT TRIGGER "~stis" ON ddl_command_start
WHEN TAG IN ('ALTER TABLE', 'ALTER FOREIGN TABLE', 'ALTER MATERIALIZED VIEW', 'ALTER TYPE', 'CREATE INDEX')
EXECUTE FUNCTION stis_internal.stis_make_way();
ALTER EVENT TRIGGER "~stis" ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER "~stis" IS 'Keeps automatic indexes out of the way of migrations.';

CREATE FUNCTION stis_internal.stis_after_grant() RETURNS event_trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_after_grant';
COMMENT ON FUNCTION stis_internal.stis_after_grant IS 'Makes the owner the grantor of every right on a channel.';
REVOKE ALL ON FUNCTION stis_internal.stis_after_grant FROM PUBLIC;

CREATE EVENT TRIGGER "~stis_grants" ON ddl_command_end WHEN TAG IN ('GRANT', 'REVOKE')
EXECUTE FUNCTION stis_internal.stis_after_grant();
ALTER EVENT TRIGGER "~stis_grants" ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER "~stis_grants" IS 'Keeps the rights on channels in a form that the database''s owner can restore.';

-- The view is replaced in place, so that the views that users have built on it stay.
ALTER FUNCTION stis_workload RENAME TO stis_workload_without_queryid;
CREATE FUNCTION stis_workload()
RETURNS TABLE (
    statement_id bigint, role regrole, query text, calls bigint, total_ms float8, mean_ms float8,
    recent_calls float8, recent_ms float8, rows_written bigint, columns_updated text[], parameters text[],
    queryid bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_workload';
COMMENT ON FUNCTION stis_workload IS 'The rows of the view stis_workload.';
CREATE OR REPLACE VIEW stis_workload AS SELECT * FROM stis_workload();
COMMENT ON COLUMN stis_workload.queryid IS 'Joins to pg_stat_statements and pg_stat_activity. It is that of the latest call.';
DROP FUNCTION stis_workload_without_queryid;
