# make, make install and make installcheck follow PostgreSQL's habits, PG_CONFIG= and DESTDIR= included.
# CUDA=1 builds the trainer for NVIDIA GPUs and CUDA=0 without; by default it does where the machine has their driver.
# make demo, make test, make lint and make bench first install what they need.
# make check-18 lints for that version and runs the SQL suite on it; make test-all runs every test on 15 to 18.
# make test-server runs PostgreSQL's own suites and ours on a server with assertions, and make test-upgrade opens the last release's data.
# make weights times plans on generated databases, and trains the time model that the library holds.

PG_CONFIG ?= $(firstword $(wildcard /usr/lib/postgresql/15/bin/pg_config) pg_config)
# The server whose headers the library is built with.
BUILD_PG_CONFIG ?= $(PG_CONFIG)
RELEASED := 40fdc31
CARGO ?= cargo
export CARGO_TARGET_DIR := target

MAJOR := $(shell $(PG_CONFIG) --version 2>/dev/null | grep -o '[0-9][0-9]*' | head -1)
BUILT := target/pg$(MAJOR)
LIBRARY := $(BUILT)/stis.so
CUDA ?= $(if $(wildcard /proc/driver/nvidia/version),1,0)
FEATURES = $(if $(filter 1,$(CUDA)),stis-trainer/cuda) $(if $(ABLATION),stis/ablation)
# The oldest toolkit whose functions are looked for. None is needed to build.
export CUDARC_CUDA_VERSION ?= 12000
SOURCES := Cargo.toml Cargo.lock $(shell find src crates/*/src crates/*/Cargo.toml -type f)
REGRESS := $(sort $(basename $(notdir $(wildcard pg_regress/sql/*.sql))))
PYTHON := target/venv/bin/python

# pgrx reads the server's headers through the first.
WITH_SERVER = PGRX_PG_CONFIG_PATH='$(CURDIR)/$(BUILT)/pg_config' C_INCLUDE_PATH='$(CURDIR)/scripts/include'
CRATES = --release --locked --workspace --no-default-features --features stis/pg$(MAJOR)
BUILT_FOR = { $(BUILD_PG_CONFIG); echo $(FEATURES); }
LIBRARY_DIR = $(DESTDIR)$(shell $(PG_CONFIG) --pkglibdir)
EXTENSION_DIR = $(DESTDIR)$(shell $(PG_CONFIG) --sharedir)/extension

.PHONY: all install uninstall installcheck package clean setup demo test test-all test-server test-upgrade lint bench weights run-weights run-demo run-test run-test-server run-test-upgrade run-check run-lint run-bench

all: $(LIBRARY)

# Up to date after make, so that sudo make install needs no cargo.
$(LIBRARY): $(SOURCES) $(BUILT)/built_for $(BUILT)/pg_config
	$(WITH_SERVER) $(CARGO) build $(CRATES) --features '$(FEATURES)'
	@install target/release/stis-trainer $(BUILT)
	@install target/release/libstis.so $@

# Changes only when PG_CONFIG names another server, or a feature is switched.
$(BUILT)/built_for: FORCE
	@echo '$(MAJOR)' | grep -q '^1[5-8]$$' || { echo 'stis needs PostgreSQL 15 to 18: set PG_CONFIG to its pg_config' >&2; exit 1; }
	@mkdir -p $(BUILT)
	@$(BUILT_FOR) | cmp -s - $@ || $(BUILT_FOR) > $@

# pgrx refuses compiler options that it does not know, such as conda-forge's. So it gets only those that the headers
# depend on, and the few that its own C code needs.
C_OPTIONS := -O2 -fPIC -fno-strict-aliasing -fwrapv -fexcess-precision=standard
PG_CONFIG_FOR_PGRX = printf '\#!/bin/sh\nif [ "$$*" = --cflags ]; then echo "$(C_OPTIONS)"; else exec "%s" "$$@"; fi\n' "$$(command -v $(BUILD_PG_CONFIG))"
$(BUILT)/pg_config: FORCE | $(BUILT)/built_for
	@$(PG_CONFIG_FOR_PGRX) | cmp -s - $@ || { $(PG_CONFIG_FOR_PGRX) > $@ && chmod +x $@; }

FORCE:

install: $(LIBRARY)
	install -d '$(LIBRARY_DIR)' '$(EXTENSION_DIR)'
	install -C -m 755 $(LIBRARY) $(BUILT)/stis-trainer '$(LIBRARY_DIR)'
	install -C -m 644 stis.control sql/stis--*.sql '$(EXTENSION_DIR)'

uninstall:
	rm -f '$(LIBRARY_DIR)/stis.so' '$(LIBRARY_DIR)/stis-trainer' '$(EXTENSION_DIR)/stis.control' '$(EXTENSION_DIR)'/stis--*.sql

package: CUDA = 1
package: $(LIBRARY)
	@scripts/package.sh $(MAJOR) $(BUILT) target/packages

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
demo test test-server test-upgrade lint bench weights: setup
	@$(MAKE) --no-print-directory run-$@

MARKED ?= not slow
test-all:
	@$(MAKE) --no-print-directory test MARKED=
	@for major in 16 17 18; do $(MAKE) --no-print-directory check-$$major TESTS=tests || exit; done

TESTS ?= tests/test_installcheck.py tests/test_upgrade.py
check-%: setup
	@server=$$(scripts/postgresql.sh $*) && $(MAKE) --no-print-directory run-check PG_CONFIG="$$server" OLDER_PG_CONFIG='$(PG_CONFIG)'

run-check: $(LIBRARY)
	$(WITH_SERVER) $(CARGO) clippy $(CRATES) -- -D warnings
	PG_CONFIG='$(PG_CONFIG)' OLDER_PG_CONFIG='$(OLDER_PG_CONFIG)' $(PYTHON) -m pytest $(TESTS)

run-demo: $(LIBRARY)
	@PG_CONFIG='$(PG_CONFIG)' $(PYTHON) -m bench.demo

run-test: $(LIBRARY)
	$(CARGO) test --release --locked --workspace --exclude stis
	PG_CONFIG='$(PG_CONFIG)' $(PYTHON) -m pytest -m '$(MARKED)'

# Every cluster of our own suite also loads auto_explain and pg_stat_statements.
run-test-server: $(LIBRARY)
	server=$$(scripts/postgresql-source.sh '$(PG_CONFIG)') && export PG_CONFIG="$$server" BUILD_PG_CONFIG='$(PG_CONFIG)' && \
		$(PYTHON) -m pytest tests/long/test_server_suites.py && STIS_OBSERVED=1 $(PYTHON) -m pytest

run-test-upgrade: $(LIBRARY) target/released/Makefile
	PG_CONFIG='$(PG_CONFIG)' $(PYTHON) -m pytest tests/long/test_released_data.py

target/released/Makefile:
	mkdir -p $(@D) && git archive $(RELEASED) | tar --extract --directory $(@D)

run-lint: $(BUILT)/pg_config
	$(CARGO) fmt --all --check
	$(WITH_SERVER) $(CARGO) check $(CRATES) --features stis-trainer/cuda
	$(WITH_SERVER) $(CARGO) clippy $(CRATES) --features stis-trainer/cuda,stis/ablation --all-targets -- -D warnings
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	target/venv/bin/shellcheck scripts/*.sh .ci/run

run-bench run-weights: export ABLATION = 1
run-bench: $(LIBRARY)
	@PG_CONFIG='$(PG_CONFIG)' $(PYTHON) -m bench $(BENCH)

run-weights: $(LIBRARY)
	@PG_CONFIG='$(PG_CONFIG)' $(PYTHON) -m bench.timings target/timings
	$(BUILT)/stis-trainer weights target/timings crates/prediction/src/shipped.weights
