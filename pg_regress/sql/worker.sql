-- The worker's SQL surface, before it has done anything.
CREATE TABLE crates (crate_no int PRIMARY KEY, label text);
CREATE INDEX stis_crates_label_idx ON crates (label);
SELECT stis_keep(NULL);
SELECT stis_keep('crates');
SELECT stis_keep('stis_crates_label_idx');
SELECT count(*) FROM stis_history;
SELECT count(*) FROM stis_indexes;
SET "stis.window" = 'Mon-Fri 22:00-06:00, sat-sun';
SET "stis.window" = '22:00-22:00';
SET stis.exclude = 'public.crates, audit.*';
SET stis.exclude = 'public crates';
SET stis.mode = 'manual';
BEGIN READ ONLY;
SELECT stis_keep('stis_crates_label_idx');
ROLLBACK;
DROP TABLE crates;
