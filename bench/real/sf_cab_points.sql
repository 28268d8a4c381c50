-- GPS fixes of San Francisco cabs: Piorkowski, Sarafijanovic-Djukic and Grossglauser, CRAWDAD epfl/mobility,
-- doi:10.15783/C7J010. The rows come on standard input, as CSV with a header.
CREATE EXTENSION postgis;
CREATE EXTENSION btree_gist;
CREATE TEMP TABLE raw (cab_id int, epoch bigint, lon float8, lat float8, occupied boolean);
\copy raw FROM pstdin CSV HEADER
CREATE TABLE fixes AS
SELECT cab_id, to_timestamp(epoch) AS seen_at, occupied, ST_Point(lon, lat, 4326)::geometry(Point, 4326) AS geom FROM raw;
VACUUM ANALYZE fixes;
