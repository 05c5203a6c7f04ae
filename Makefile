PYTHON ?= python3
BIN := .venv/bin
RELEASE_COMMIT := 2724772
RELEASE_SOURCE := .venv/release-$(RELEASE_COMMIT)/src
export WANDB_ERROR_REPORTING := false

.PHONY: demo test lint install bench bench-gpu studies control measured browser

demo: install
	$(BIN)/latentdrift experiment=quickstart

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/installed-bench: .venv/installed
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/pip install --quiet --no-deps particles==0.4  # it pins NumPy 1, but runs on 2
	touch $@

$(RELEASE_SOURCE):
	git archive --prefix=$(dir $@) $(RELEASE_COMMIT) | tar -x

# The rest take minutes each, and print the figures in docs/.
bench: .venv/installed-bench $(RELEASE_SOURCE)
	$(BIN)/python scripts/bench/filters.py
	$(BIN)/python scripts/bench/breadth.py
	$(BIN)/python scripts/bench/parameters.py
	$(BIN)/python scripts/bench/smoothing.py
	$(BIN)/python scripts/bench/fit.py latentdrift
	$(BIN)/python scripts/bench/planning.py
	$(BIN)/python scripts/bench/estimator.py
	$(BIN)/python scripts/bench/command.py
	$(BIN)/python scripts/bench/tracking.py $(RELEASE_SOURCE)
	$(BIN)/python scripts/bench/release.py $(RELEASE_SOURCE) $(LATENTDRIFT_DATA)
	$(if $(LATENTDRIFT_DATA),$(BIN)/python scripts/bench/training.py $(LATENTDRIFT_DATA))

bench-gpu: .venv/installed-bench
	$(BIN)/pip install --quiet 'jax[cuda13]'
	$(BIN)/python scripts/bench/filters.py --device cuda

studies: install
	$(BIN)/python scripts/check_filters.py
	$(BIN)/python scripts/check_tracking.py
	$(BIN)/python scripts/check_sweeps.py
	$(BIN)/python scripts/check_plants.py
	$(BIN)/python scripts/check_disturbances.py
	$(BIN)/python scripts/check_fitting.py coverage

control: .venv/installed-bench
	$(BIN)/python scripts/check_planning.py

measured: install
	$(BIN)/python scripts/check_measured.py $(LATENTDRIFT_DATA)
	$(BIN)/python scripts/check_identification.py $(LATENTDRIFT_DATA)
	$(BIN)/python scripts/check_monitoring.py $(LATENTDRIFT_DATA)
	LATENTDRIFT_DATA=$(abspath $(LATENTDRIFT_DATA)) $(BIN)/python scripts/check_fitting.py emps tanks

browser: install
	$(BIN)/pip install --quiet --editable '.[browser]'
	$(BIN)/python scripts/check_reports.py
