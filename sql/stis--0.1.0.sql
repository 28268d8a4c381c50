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
RETURNS TABLE (capturing boolean, statements bigint, samples_dropped bigint, statements_evicted bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'stis_status';
COMMENT ON FUNCTION stis_status IS 'The row of the view stis_status.';

CREATE VIEW stis_status AS SELECT * FROM stis_status();
COMMENT ON VIEW stis_status IS 'Whether traffic is captured, and what the store has had to let go.';

GRANT SELECT ON stis_workload, stis_status TO PUBLIC;
