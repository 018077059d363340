PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

# Folders too, so that removing a file counts as a change.
SOURCES := setup.py CMakeLists.txt $(shell find transpiler ops csrc -not -path '*__pycache__*')
CXX_FILES := $(shell find csrc tests -name '*.cc' -o -name '*.h')
INSTALLED := $(VENV)/installed

.PHONY: install demo test bench lint format clean

install: $(INSTALLED)

demo: $(INSTALLED)
	fleetrun --host 127.0.0.1 --nproc_per_node 2 --log_dir build/demo-log examples/digits.py

test: $(INSTALLED)
	pytest -n 2 --dist loadgroup $(ARGS)

bench: $(INSTALLED) $(VENV)/peers
	python benchmarks/run.py $(ARGS)

lint: $(INSTALLED)
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(CXX_FILES)
	mkdir -p build/mypy/paddle_collective
	ln -sfn -t build/mypy/paddle_collective $(CURDIR)/transpiler $(CURDIR)/ops
	cd build/mypy && mypy --config-file $(CURDIR)/pyproject.toml --explicit-package-bases paddle_collective

format: $(INSTALLED)
	ruff format .
	ruff check --fix .
	clang-format -i $(CXX_FILES)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(VENV)/dependencies: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q 'setuptools>=77' cmake ninja nanobind
	$(VENV)/bin/pip install -q --no-build-isolation '.[examples,test,lint]'
	touch $@

# A plain install, so that tests meet the package as users do. The C++ build is incremental.
$(INSTALLED): $(VENV)/dependencies $(SOURCES)
	rm -rf build/lib.*
	$(VENV)/bin/pip install -q --no-build-isolation --no-deps --force-reinstall .
	touch $@

$(VENV)/peers: $(VENV)/dependencies
	$(VENV)/bin/pip install -q torch==2.13.0
	touch $@
