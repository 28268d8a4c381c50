"""Other servers, and partitions on them, through postgres_fdw."""

from harness.cluster import Cluster, Connection

COLUMNS = """SELECT string_agg(format('%%I %%s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum)
             FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0"""


def add_server(connection: Connection, name: str, server: Cluster, database: str) -> None:
    connection.execute(f"""
        CREATE EXTENSION IF NOT EXISTS postgres_fdw;
        CREATE SERVER {name} FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '127.0.0.1', port '{server.port}', dbname '{database}', batch_size '1000');
        CREATE USER MAPPING FOR CURRENT_USER SERVER {name} OPTIONS (user 'postgres', password '{server.password}')""")


def add_shard(coordinator: Connection, table: str, values: str, server: Cluster, database: str) -> None:
    """Makes the table `part` in that database the partition for these values."""
    ((columns,),) = coordinator.execute(COLUMNS, [table])
    server.psql(database, f"CREATE EXTENSION stis; CREATE TABLE part ({columns})")
    add_server(coordinator, database, server, database)
    coordinator.execute(f"""
        CREATE FOREIGN TABLE {database} PARTITION OF {table} FOR VALUES {values}
            SERVER {database} OPTIONS (table_name 'part')""")
