-- A bad argument gets an error that names it.
CREATE TABLE shelf (shelf_no int, label text, doc json);
CREATE VIEW shelf_view AS TABLE shelf;
\set query '''SELECT * FROM shelf'''
SELECT * FROM stis_recommend(budget => 'plenty', queries => ARRAY[:query]);
SELECT * FROM stis_recommend(budget => '-1MB', queries => ARRAY[:query]);
SELECT * FROM stis_recommend(method => 'guess', queries => ARRAY[:query]);
SELECT * FROM stis_recommend(method => 'ddpg', queries => ARRAY[:query]);
SELECT * FROM stis_recommend(time_limit => '-1 s', queries => ARRAY[:query]);
SELECT * FROM stis_recommend(calls => '{1}');
SELECT * FROM stis_recommend(queries => ARRAY[:query], calls => '{1, 2}');
SELECT * FROM stis_recommend(queries => ARRAY[:query], calls => '{NaN}');
SELECT * FROM stis_recommend(queries => array_fill(:query::text, '{100001}'));
SELECT stis_explain(NULL);
SELECT stis_explain('SELECT 1; SELECT 2');
SELECT stis_explain('SELEC 1');
SELECT stis_explain('VACUUM shelf');
SELECT stis_explain(:query, hide => '{shelf}');
SELECT stis_explain(:query, '{DROP TABLE shelf}');
SELECT stis_explain(:query, '{CREATE INDEX ON nowhere (a)}');
SELECT stis_explain(:query, '{CREATE INDEX ON shelf_view (label)}');
SELECT stis_explain(:query, '{CREATE INDEX ON shelf (nothing)}');
SELECT stis_explain(:query, '{CREATE INDEX ON shelf (doc)}');
SELECT stis_explain(:query, '{CREATE INDEX ON shelf (ctid)}');
SELECT stis_explain(:query, '{CREATE INDEX ON shelf ((shelf_no + random()))}');
SELECT stis_explain(:query, '{CREATE INDEX ON shelf USING hash (label DESC)}');
SELECT stis_explain(:query, '{"CREATE INDEX ON shelf USING hash (label, shelf_no)"}');
SELECT stis_explain(:query, '{CREATE INDEX ON shelf (label) INCLUDE (lower(label))}');
SELECT stis_explain(:query, '{CREATE INDEX ON shelf (label) WITH (fillfactor = 1)}');
-- Letter case and blanks do not matter.
SELECT count(*) FROM stis_recommend(budget => ' 1 gb ', method => ' Search ', queries => ARRAY[:query]);
DROP TABLE shelf CASCADE;
