-- radius dispatch 40
SELECT count(*) FROM pickups WHERE ST_DWithin(place, ST_Point(-73.9626, 40.8075, 4326)::geography, 300);
-- radius_in_evening dispatch 30
SELECT count(*) FROM pickups WHERE ST_DWithin(place, ST_Point(-73.9855, 40.7580, 4326)::geography, 200) AND pickup_time >= '2014-04-18 18:00' AND pickup_time < '2014-04-19';
-- nearest dispatch 60
SELECT pickup_time, base FROM pickups ORDER BY place <-> ST_Point(-73.9442, 40.6782, 4326)::geography LIMIT 10;
-- along_route analytics 10
SELECT count(*) FROM pickups WHERE ST_DWithin(place, 'LINESTRING(-73.9580 40.7150, -73.9540 40.7200, -73.9510 40.7240)'::geography, 50);
-- base_trail dispatch 20
SELECT ST_MakeLine(place::geometry ORDER BY pickup_time) FROM pickups WHERE base = 'B02764' AND pickup_time >= '2014-04-10 08:00' AND pickup_time < '2014-04-10 12:00';
-- time_window analytics 20
SELECT base, count(*) FROM pickups WHERE pickup_time >= '2014-04-22 17:00' AND pickup_time < '2014-04-22 18:00' GROUP BY base;
