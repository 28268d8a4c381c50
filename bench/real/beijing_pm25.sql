-- Hourly PM2.5 and weather in Beijing, 2010 to 2014: Song Xi Chen, UCI Machine Learning Repository,
-- doi:10.24432/C5JS49, CC BY 4.0. The rows come on standard input, as CSV with a header.
CREATE TABLE air (
    no int, year int, month int, day int, hour int, pm25 int, dew_point int, temperature float8, pressure float8,
    wind text, wind_speed float8, snow_hours int, rain_hours int);
\copy air FROM pstdin CSV HEADER NULL 'NA'
VACUUM ANALYZE air;
