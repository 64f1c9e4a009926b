PYTHON ?= python3
VENV := .venv
OLDEST := .venv-oldest

export SPARK_LOCAL_IP ?= 127.0.0.1
# spark-submit finds its Python and its jars through PATH.
IN_VENV := PATH="$(CURDIR)/$(VENV)/bin:$$PATH"

.PHONY: install java train test test-all test-oldest lint bench

install: $(VENV)/installed

$(VENV)/installed: constraints.txt
$(OLDEST)/installed: constraints-oldest.txt
%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $$(grep '^torch==' $(filter %.txt,$^))
	$*/bin/pip install --quiet --constraint $(filter %.txt,$^) --editable '.[dev]'
	touch $@

java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 || \
		{ echo "Spark needs Java 17: install it, or set JAVA_HOME." >&2; exit 1; }

train: java install
	$(IN_VENV) spark-submit jobs/train.py --output runs/sample --overwrite

test: java install
	$(VENV)/bin/pytest -m 'not slow'

test-all: java install
	$(VENV)/bin/pytest

test-oldest: java $(OLDEST)/installed
	$(OLDEST)/bin/pytest -m 'not slow'

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: java install
	$(VENV)/bin/pip install --quiet --no-deps --constraint constraints.txt timm
	$(IN_VENV) python -m benchmarks $(BENCH)
