CREATE TABLE parcel AS SELECT n AS parcel_no, n * 7919 % 5003 AS route_no, md5(n::text) AS code FROM generate_series(1, 20000) n;
ANALYZE parcel;
\set queries 'ARRAY[''SELECT * FROM parcel WHERE route_no = $1'', ''SELECT * FROM parcel WHERE upper(code) = $1'']'
\pset format unaligned
SELECT step, action, ddl, table_name, statements FROM stis_recommend(queries => :queries, calls => '{10, 1}');
-- What cannot be planned is skipped, with its reason.
SELECT ddl FROM stis_recommend(queries => ARRAY['SELEC 1', 'SELECT * FROM gone', 'VACUUM'] || (:queries)[1:1]);
-- An empty result says why.
SELECT ddl FROM stis_recommend(queries => '{}');
SELECT ddl FROM stis_recommend(queries => '{SELECT * FROM gone}');
SELECT ddl FROM stis_recommend(queries => '{SELECT * FROM parcel}');
\set VERBOSITY terse
SELECT ddl FROM stis_recommend(queries => :queries, budget => '8kB');
-- Advice that was followed is not given again.
SELECT ddl FROM stis_recommend(queries => :queries, calls => '{10, 1}') \gexec
SELECT ddl FROM stis_recommend(queries => :queries);
DROP TABLE parcel;
