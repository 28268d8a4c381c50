CREATE TABLE reading AS SELECT n AS reading_no, n * 7919 % 20011 AS meter_no FROM generate_series(1, 20000) n;
CREATE INDEX by_number ON reading (reading_no);
ANALYZE reading;
\set by_meter '''SELECT * FROM reading WHERE meter_no = 5'''
\set by_number '''SELECT * FROM reading WHERE reading_no = 5'''
\pset format unaligned
SELECT split_part(line, '  (cost', 1) FROM stis_explain(:by_meter, '{CREATE INDEX by_meter ON reading (meter_no)}') line;
SELECT split_part(line, '  (cost', 1) FROM stis_explain(:by_number, hide => '{by_number}') line;
SELECT query, sign(cost_after - cost_before) AS change, indexes_used, skipped
FROM stis_what_if('{create index on READING (METER_NO);}', ARRAY[:by_meter, :by_number, 'SELECT * FROM gone']);
-- Nothing was built, and nothing is left behind.
EXPLAIN (COSTS OFF) SELECT * FROM reading WHERE meter_no = 5;
DROP TABLE reading;
