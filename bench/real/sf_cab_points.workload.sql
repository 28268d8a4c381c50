-- radius dispatch 40
SELECT count(DISTINCT cab_id) FROM fixes WHERE ST_DWithin(geom, ST_Point(-122.4786, 37.8080, 4326), 0.002);
-- radius_in_hour dispatch 40
SELECT DISTINCT cab_id FROM fixes WHERE ST_DWithin(geom, ST_Point(-122.3937, 37.7955, 4326), 0.002) AND seen_at BETWEEN '2008-05-20 16:00+00' AND '2008-05-20 17:00+00';
-- nearest dispatch 60
SELECT cab_id, seen_at FROM fixes ORDER BY geom <-> ST_Point(-122.4194, 37.7793, 4326) LIMIT 10;
-- nearest_free dispatch 60
SELECT cab_id, seen_at FROM fixes WHERE NOT occupied ORDER BY geom <-> ST_Point(-122.4350, 37.7620, 4326) LIMIT 5;
-- trajectory dispatch 30
SELECT ST_Length(ST_MakeLine(geom ORDER BY seen_at)) FROM fixes WHERE cab_id = 217 AND seen_at >= '2008-05-20 07:00+00' AND seen_at < '2008-05-21 07:00+00';
-- last_fixes dispatch 50
SELECT seen_at, geom FROM fixes WHERE cab_id = 88 ORDER BY seen_at DESC LIMIT 20;
-- time_window analytics 20
SELECT count(*) FILTER (WHERE occupied), count(*) FROM fixes WHERE seen_at >= '2008-05-21 01:00+00' AND seen_at < '2008-05-21 01:10+00';
