# Every target makes its own virtual environment, and again whenever pyproject.toml changes.
PYTHON ?= python3
DEMO := .venv-demo
DEV := .venv
BENCH := .venv-bench

.PHONY: demo test lint bench cluster-demo clean

demo: $(DEMO)/installed
	$(DEMO)/bin/snowglm train configs/flights.toml --overwrite

test: $(DEV)/installed
	$(DEV)/bin/pytest -q -n auto --dist loadfile

# mypy doesn't follow the package-dir mapping, so it gets a copy that is laid out as installed.
lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -R interfaces build/typed/snowglm && cp -R learner pipeline build/typed/snowglm
	cd build/typed && ../../$(DEV)/bin/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache snowglm

bench: $(BENCH)/installed
	$(BENCH)/bin/python -m benchmarks $(SUITES)

cluster-demo: $(DEV)/installed
	$(DEV)/bin/python examples/dask_cluster.py configs/flights.toml

clean:
	rm -rf $(DEMO) $(DEV) $(BENCH) build runs

$(DEV)/installed: EXTRAS := [test]
$(BENCH)/installed: EXTRAS := [bench]
%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --editable ".$(EXTRAS)"
	touch $@
