#!/usr/bin/env bash
# Packs what make has built as a tarball and a .deb. Usage: package.sh MAJOR BUILD_FOLDER OUTPUT_FOLDER
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022
major=$1 built=$2 output=$3
version=$(sed -n "s/^default_version = '\(.*\)'/\1/p" stis.control)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$output"

name=stis-$version-pg$major-$(uname -m)
files=$stage/$name
install -D -m 755 -s -t "$files/lib" "$built/stis.so" "$built/stis-trainer"
install -D -m 644 -t "$files/extension" stis.control sql/stis--*.sql
install -D -m 644 -t "$files/doc" README.md CHANGELOG.md LICENSE
install -D -m 644 -t "$files/doc/docs" docs/*
sed "s/^major=.*/major=$major/" scripts/install.sh | install -m 755 /dev/stdin "$files/install.sh"
tar --create --gzip --owner=0 --group=0 --file "$output/$name.tar.gz" --directory "$stage" "$name"

package=postgresql-$major-stis
architecture=$(dpkg --print-architecture)
root=$stage/debian/$package
install -D -m 755 -t "$root/usr/lib/postgresql/$major/lib" "$files"/lib/*
install -D -m 644 -t "$root/usr/share/postgresql/$major/extension" "$files"/extension/*
mkdir -p "$root/DEBIAN" "$root/usr/share/doc"
cp -R "$files/doc" "$root/usr/share/doc/$package"
mv "$root/usr/share/doc/$package"/{LICENSE,copyright}
# dpkg-shlibdeps wants to stand in a source package.
touch "$stage/debian/control"
libraries=$(cd "$stage" && dpkg-shlibdeps -O "$root/usr/lib/postgresql/$major/lib"/* 2>/dev/null)
cat >"$root/DEBIAN/control" <<CONTROL
Package: $package
Version: $version
Architecture: $architecture
Maintainer: The stis developers
Installed-Size: $(du -sk "$root" | cut -f1)
Depends: postgresql-$major (>= $major.0), ${libraries#shlibs:Depends=}
Section: database
Priority: optional
Description: keeps PostgreSQL's indexes right for its traffic
 Index advice and automatic tuning, spatial and temporal indexes above all,
 with approximate aggregates and a prioritised transfer queue.
CONTROL
dpkg-deb --build --root-owner-group -Zgzip "$root" "$output/${package}_${version}_$architecture.deb" >/dev/null
ls "$output/$name.tar.gz" "$output/${package}_${version}_$architecture.deb"
