# make, make install and make installcheck follow PostgreSQL's habits, PG_CONFIG= and DESTDIR= included.
# CUDA=1 builds the trainer for NVIDIA GPUs and CUDA=0 without; by default it does where the machine has their driver.
# make demo, make test, make lint and make bench first install what they need.

PG_CONFIG ?= $(firstword $(wildcard /usr/lib/postgresql/15/bin/pg_config) pg_config)
CARGO ?= cargo
export CARGO_TARGET_DIR := target

LIBRARY := target/release/libstis.so
TRAINER := target/release/stis-trainer
CUDA ?= $(if $(wildcard /proc/driver/nvidia/version),1,0)
# The oldest toolkit whose functions are looked for. None is needed to build.
export CUDARC_CUDA_VERSION ?= 12000
SOURCES := Cargo.toml Cargo.lock $(shell find src crates/*/src crates/*/Cargo.toml -type f)
REGRESS := $(sort $(basename $(notdir $(wildcard pg_regress/sql/*.sql))))
PYTHON := target/venv/bin/python

# pgrx reads the server's headers through this.
WITH_SERVER = PGRX_PG_CONFIG_PATH="$$(command -v $(PG_CONFIG))"
BUILT_FOR = { $(PG_CONFIG); echo CUDA=$(CUDA); }
LIBRARY_DIR = $(DESTDIR)$(shell $(PG_CONFIG) --pkglibdir)
EXTENSION_DIR = $(DESTDIR)$(shell $(PG_CONFIG) --sharedir)/extension

.PHONY: all install uninstall installcheck clean setup demo test lint bench run-demo run-test run-lint run-bench

all: $(LIBRARY)

# Up to date after make, so that sudo make install needs no cargo.
$(LIBRARY): $(SOURCES) target/pg_config
	$(WITH_SERVER) $(CARGO) build --release --locked --workspace $(if $(filter 1,$(CUDA)),--features stis-trainer/cuda)
	@touch $@

# Changes only when PG_CONFIG names another server, or CUDA is switched.
target/pg_config: FORCE
	@$(PG_CONFIG) --version | grep -q ' 15\.' || { echo 'stis needs PostgreSQL 15: set PG_CONFIG to its pg_config' >&2; exit 1; }
	@mkdir -p target
	@$(BUILT_FOR) | cmp -s - $@ || $(BUILT_FOR) > $@

FORCE:

install: $(LIBRARY)
	install -d '$(LIBRARY_DIR)' '$(EXTENSION_DIR)'
	install -m 755 $(LIBRARY) '$(LIBRARY_DIR)/stis.so'
	install -m 755 $(TRAINER) '$(LIBRARY_DIR)'
	install -m 644 stis.control sql/stis--*.sql '$(EXTENSION_DIR)'

uninstall:
	rm -f '$(LIBRARY_DIR)/stis.so' '$(LIBRARY_DIR)/stis-trainer' '$(EXTENSION_DIR)/stis.control' '$(EXTENSION_DIR)'/stis--*.sql

# Against the running server that the PG* variables name.
installcheck:
	@mkdir -p target/pg_regress
	"$$(dirname "$$($(PG_CONFIG) --pgxs)")/../test/regress/pg_regress" --bindir="$$($(PG_CONFIG) --bindir)" \
		--inputdir=pg_regress --outputdir=target/pg_regress --dbname=contrib_regression --load-extension=stis $(REGRESS)

clean:
	rm -rf target

setup:
	@scripts/setup.sh '$(PG_CONFIG)'

# A second make, because the first may have looked for pg_config before it was installed.
demo test lint bench: setup
	@$(MAKE) --no-print-directory run-$@

run-demo: $(LIBRARY)
	@PG_CONFIG='$(PG_CONFIG)' $(PYTHON) -m bench.demo

run-test: $(LIBRARY)
	$(CARGO) test --release --locked --workspace --exclude stis
	PG_CONFIG='$(PG_CONFIG)' $(PYTHON) -m pytest

run-lint:
	$(CARGO) fmt --all --check
	$(WITH_SERVER) $(CARGO) check --release --locked --workspace --all-features
	$(WITH_SERVER) $(CARGO) clippy --release --locked --workspace --all-targets --all-features -- -D warnings
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	target/venv/bin/shellcheck scripts/*.sh .ci/run

run-bench: $(LIBRARY)
	@PG_CONFIG='$(PG_CONFIG)' $(PYTHON) -m bench $(BENCH)
