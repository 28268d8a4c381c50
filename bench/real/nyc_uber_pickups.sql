-- Uber pickups in New York, April 2014: NYC Taxi and Limousine Commission, released to FiveThirtyEight.
-- The rows come on standard input, as CSV with a header.
CREATE EXTENSION postgis;
CREATE TEMP TABLE raw (pickup_time timestamp, lon float8, lat float8, base text);
\copy raw FROM pstdin CSV HEADER
CREATE TABLE pickups AS SELECT pickup_time, base, ST_Point(lon, lat, 4326)::geography(Point, 4326) AS place FROM raw;
VACUUM ANALYZE pickups;
