#!/usr/bin/env bash
# Installs what is missing for make demo, test, lint and bench on Debian or Ubuntu. Usage: setup.sh PG_CONFIG
set -euo pipefail
cd "$(dirname "$0")/.."

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_install() {
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet=2 --no-install-recommends "$@"
}

install_packages() {
  echo "stis: installing with apt: $*"
  as_root apt-get update --quiet=2
  if [[ $* == *postgresql* ]] && ! apt-cache show postgresql-server-dev-15 >/dev/null 2>&1; then
    echo "stis: this release has no PostgreSQL 15, so adding the PostgreSQL project's apt repository"
    apt_install postgresql-common ca-certificates gnupg
    as_root /usr/share/postgresql-common/pgdg/apt.postgresql.org.sh -y
  fi
  # Installing the server would otherwise create a cluster and start it.
  local override=/etc/postgresql-common/createcluster.d/stis-setup.conf
  echo 'create_main_cluster = false' | as_root install -D -m 644 /dev/stdin $override
  # shellcheck disable=SC2064
  trap "as_root rm -f $override" EXIT
  apt_install "$@"
}

if ! command -v cargo >/dev/null; then
  echo 'stis: needs Rust 1.100 or later, from https://rustup.rs' >&2
  exit 1
fi

packages=(build-essential libclang-dev python3-venv)
# A server of the user's own choosing comes with its own headers and PostGIS.
case $1 in
  pg_config | /usr/lib/postgresql/15/*)
    packages+=(postgresql-15 postgresql-server-dev-15 postgresql-15-postgis-3 postgresql-15-hypopg)
    ;;
esac
missing=()
for package in "${packages[@]}"; do
  [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
if ((${#missing[@]})); then
  install_packages "${missing[@]}"
fi

if ! cmp -s scripts/requirements.txt target/venv/requirements.txt; then
  echo "stis: installing with pip, into target/venv: $(xargs <scripts/requirements.txt)"
  python3 -m venv target/venv
  target/venv/bin/python -m pip install --quiet --disable-pip-version-check --requirement scripts/requirements.txt
  cp scripts/requirements.txt target/venv/
fi
