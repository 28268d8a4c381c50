#!/bin/sh
# Installs the files of this tarball. Usage: install.sh [PG_CONFIG]
set -eu
major=set-by-package.sh
pg_config=${1:-pg_config}
here=$(dirname "$0")
if ! "$pg_config" --version | grep -q "^PostgreSQL ${major}[^0-9]"; then
  echo "stis: this build is for PostgreSQL $major: pass the path of that server's pg_config" >&2
  exit 1
fi
install -D -m 755 -t "${DESTDIR:-}$("$pg_config" --pkglibdir)" "$here"/lib/*
install -D -m 644 -t "${DESTDIR:-}$("$pg_config" --sharedir)/extension" "$here"/extension/*
