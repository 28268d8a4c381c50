#!/usr/bin/env bash
# Prints the pg_config of a PostgreSQL with PostGIS, from conda-forge unless apt has put one here.
# Usage: postgresql.sh MAJOR
set -euo pipefail
cd "$(dirname "$0")/.."
major=$1
if [ -e "/usr/share/postgresql/$major/extension/postgis.control" ] && [ -e "/usr/include/postgresql/$major/server" ]; then
  echo "/usr/lib/postgresql/$major/bin/pg_config"
  exit
fi

# Under root the tests run the server as another user, who may not get into this folder.
prefix=$([ "$(id -u)" = 0 ] && echo /opt/stis || echo "$PWD/target")/postgresql-$major
if [ ! -e "$prefix/for-stis-tests" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "stis: needs micromamba, or apt's postgresql-server-dev-$major and postgresql-$major-postgis-3" >&2
    exit 1
  fi
  echo "stis: installing with micromamba, into $prefix: postgresql=$major postgis" >&2
  micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "postgresql=$major" postgis >&2
  touch "$prefix/for-stis-tests"
fi
echo "$prefix/bin/pg_config"
