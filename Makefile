PYTHON ?= python3
VENV := .venv
OLDEST := .venv-oldest
SEAWEEDFS := .venv-seaweedfs

export SPARK_LOCAL_IP ?= 127.0.0.1
# spark-submit finds its Python and its jars through PATH.
IN_VENV := PATH="$(CURDIR)/$(VENV)/bin:$$PATH"
# The JVM's optimising compiler would take a whole core, and runs this short do not repay it.
QUICK_JVM := -XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m -XX:+UseSerialGC
SUBMIT := $(IN_VENV) spark-submit --master 'local[2]' --driver-java-options '$(QUICK_JVM)'
# The tests that need no Spark run beside those that do.
QUICK := -m 'not slow' --preload --numprocesses 2 --dist loadgroup
# A run of its own, since a process cannot be rid of the device again.
ON_A_SECOND_DEVICE := --device simulated tests/devices
# The engines' tests again, as on a fork of Spark that lacks every private handle.
BY_THE_PUBLIC_API := --public-api tests/cluster/test_recovery.py \
	$(addprefix tests/training/test_,same_model.py chunks.py faults.py)

.PHONY: install java s3-server train test test-quick test-device test-all test-oldest lint bench

install: $(VENV)/installed

# Installs the package with the extra $(1). $< is the file of pinned versions.
define install-extra
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $$(grep '^torch==' $<)
	$(@D)/bin/python -m pip install --quiet --constraint $< --editable '.[$(1)]'
endef

$(VENV)/installed-spark: constraints.txt pyproject.toml
	$(call install-extra,spark)
	touch $@

$(VENV)/installed: constraints.txt pyproject.toml
	$(call install-extra,dev)
	touch $@ $@-spark

$(OLDEST)/installed: constraints-oldest.txt pyproject.toml
	$(call install-extra,test)
	$(@D)/bin/python -m pip install --quiet --constraint $< pydantic chardet
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt --upgrade \
		--target $(@D)/job pydantic chardet
	touch $@

java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 || \
		{ echo "Spark needs Java 17: install it, or set JAVA_HOME." >&2; exit 1; }

# The tests that need it are skipped without it, and say so.
s3-server:
	@if [ ! -x $(SEAWEEDFS)/bin/weed ] && command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/$(SEAWEEDFS)" \
			--override-channels --channel conda-forge seaweedfs=4.18; \
	fi

train: java $(VENV)/installed-spark
	$(SUBMIT) jobs/train_samples.py

test: java install
	$(MAKE) --no-print-directory --jobs 2 --output-sync test-quick test-device

test-quick:
	$(VENV)/bin/pytest $(QUICK)

test-device:
	$(VENV)/bin/pytest $(ON_A_SECOND_DEVICE)

test-all: java install s3-server
	$(VENV)/bin/pytest
	$(VENV)/bin/pytest $(ON_A_SECOND_DEVICE)
	$(VENV)/bin/pytest $(BY_THE_PUBLIC_API)

# The library beside Databricks' old pydantic and chardet, then the job with its own ahead of them.
test-oldest: java $(OLDEST)/installed
	$(OLDEST)/bin/pytest $(QUICK)
	PYTHONPATH="$(CURDIR)/$(OLDEST)/job" $(OLDEST)/bin/pytest -m 'job and not slow'

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

bench: java install
	$(VENV)/bin/pip install --quiet --no-deps --constraint constraints.txt timm
	$(IN_VENV) python -m benchmarks $(BENCH)
