#!/usr/bin/env bash
# Builds Debian's PostgreSQL 15 with assertions, and prints its pg_config. Its source, with the server's own test
# suites, stays in the folder `source` beside `bin`. Usage: postgresql-source.sh PG_CONFIG_OF_APT
set -euo pipefail
cd "$(dirname "$0")/.."
packaged=$1
# Under root the tests run the server as another user, who may not get into this folder.
prefix=$([ "$(id -u)" = 0 ] && echo /opt/stis || echo "$PWD/target")/postgresql-15-assertions

fetch_source() {
  mkdir -p apt/lists/partial apt/sources
  # The machine's own repositories, asked for sources in a folder of our own.
  for list in /etc/apt/sources.list /etc/apt/sources.list.d/*; do
    [ ! -f "$list" ] || sed 's/^deb /deb-src /; s/^Types:.*/Types: deb-src/' "$list" >"apt/sources/${list##*/}"
  done
  local apt=(apt-get --quiet=2 -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$PWD/apt/sources"
    -o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt")
  # Some of them have no sources.
  "${apt[@]}" update || true
  "${apt[@]}" source postgresql-15
  mv postgresql-15-*/ source
}

build() {
  rm -rf "$prefix"
  mkdir -p "$prefix"
  cd "$prefix"
  fetch_source
  cd source
  ./configure --prefix="$prefix" --enable-cassert --with-icu --with-libxml --without-readline CFLAGS=-O1
  make -j"$(nproc)" world-bin
  make install-world-bin
  make -C src/test/regress
  make -C src/test/isolation
  # Assertions change no structure that these use, so apt's builds load.
  ln -s "$("$packaged" --pkglibdir)"/{postgis,hypopg}*.so "$("$prefix/bin/pg_config" --pkglibdir)"
  ln -s "$("$packaged" --sharedir)"/extension/{postgis,hypopg}* "$("$prefix/bin/pg_config" --sharedir)/extension"
  touch "$prefix/for-stis-tests"
}

if [ ! -e "$prefix/for-stis-tests" ]; then
  echo "stis: building PostgreSQL 15 with assertions, in $prefix" >&2
  sudo=$([ "$(id -u)" = 0 ] || echo sudo)
  $sudo apt-get install --yes --quiet=2 --no-install-recommends dpkg-dev bison flex libicu-dev libxml2-dev pkg-config zlib1g-dev >&2
  mkdir -p target
  # The server's makefiles must not take this project's variables.
  (unset MAKEFLAGS MAKELEVEL PG_CONFIG && build) >target/postgresql-source.log 2>&1
fi
echo "$prefix/bin/pg_config"
