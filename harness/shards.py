"""Partitions on other servers, through postgres_fdw."""

from harness.cluster import Cluster, Connection

COLUMNS = """SELECT string_agg(format('%%I %%s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum)
             FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0"""


def add_shard(coordinator: Connection, table: str, values: str, server: Cluster, database: str) -> None:
    """Makes the table `part` in that database the partition for these values."""
    ((columns,),) = coordinator.execute(COLUMNS, [table])
    server.psql(database, f"CREATE EXTENSION stis; CREATE TABLE part ({columns})")
    coordinator.execute(f"""
        CREATE EXTENSION IF NOT EXISTS postgres_fdw;
        CREATE SERVER {database} FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '127.0.0.1', port '{server.port}', dbname '{database}', batch_size '1000');
        CREATE USER MAPPING FOR CURRENT_USER SERVER {database}
            OPTIONS (user 'postgres', password '{server.password}');
        CREATE FOREIGN TABLE {database} PARTITION OF {table} FOR VALUES {values}
            SERVER {database} OPTIONS (table_name 'part')""")
