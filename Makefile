PYTHON ?= python3
BIN := .venv/bin
PROBE := $(wildcard setup.py agent/*/*.c agent/*/*.h)

.PHONY: run test lint stubs dashboards

run: .venv/installed
	@$(BIN)/warpwatch up --data .warpwatch --demo-without-gpu

test: .venv/installed-dev $(if $(shell command -v npm),node_modules/installed)
	$(BIN)/pytest -n 3 --dist loadfile --durations 10

lint: .venv/installed-dev node_modules/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	files=$$(git ls-files --cached --others --exclude-standard '*.c' '*.h' '*.cu') && \
		$(BIN)/clang-format --dry-run --Werror $$files
	node_modules/.bin/biome ci --error-on-warnings --no-errors-on-unmatched
	$(BIN)/python scripts/check-js-types

stubs: .venv/installed-dev
	scripts/stubs

dashboards: .venv/installed-dev
	$(BIN)/python dashboards/grafana.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt $(PROBE) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[collector,cuda]'
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt $(PROBE) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[collector,cuda,dev]'
	@touch $@ .venv/installed

node_modules/installed: package.json
	npm install --include=dev --ignore-scripts --no-audit --no-fund
	@touch $@
