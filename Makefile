PYTHON ?= python3
BIN := .venv/bin

# The packages are installed without byte code. Unless Python may save it, each process that a test starts compiles them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs lint quick test test-wheel test-arm format bench-setup gpu-check

demo: .venv/demo.stamp
	$(BIN)/layertap extract examples/mouse.txt -o demo.store --overwrite
	$(BIN)/layertap stats demo.store
	$(BIN)/layertap senses demo.store --word mouse --layers -1
	$(BIN)/layertap report demo.store -o demo.html --words mouse --overwrite

# Any warning, such as a broken link, stops the build.
docs: .venv/docs.stamp
	$(BIN)/python docs/reference/generate.py
	$(BIN)/python docs/notebook.py
	$(BIN)/sphinx-build -q --fresh-env --fail-on-warning -d build/doctrees docs site

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: lint
	$(BIN)/pytest -n 2 -m "not slow"

test: lint
	$(BIN)/pytest -n 2

# The oldest and the newest Python in pyproject.toml, with the dependencies that a user gets today.
CLAIMED := $(shell sed -n 's/.*Python :: \(3\.[0-9]*\)".*/\1/p' pyproject.toml)
PYTHONS ?= $(firstword $(CLAIMED)) $(lastword $(CLAIMED))

test-wheel: $(PYTHONS:%=test-wheel-%)

test-wheel-%: build/python%/bin/python
	$< tests/platforms/check_wheel.py

test-arm: build/arm/ready.stamp
	build/arm/python tests/platforms/smoke.py
	build/arm/python -m pytest tests/kernels

format: .venv/test.stamp
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# OpenVINO's only other dependency reports usage.
bench-setup: .venv/test.stamp
	$(BIN)/pip install -q -c constraints.txt --no-deps openvino
	$(BIN)/pip install -q -c constraints.txt faiss-cpu

# It installs nothing, since .venv has torch for the CPU. Run it in the environment that you use.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[plot]"
	touch $@

.venv/docs.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -c constraints.txt -e . furo myst-parser sphinx
	touch $@

.venv/test.stamp: pyproject.toml constraints.txt | .venv/docs.stamp
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[all]" concept-erasure datasets duckdb hypothesis import-linter minicons mypy peft playwright polars pytest pytest-xdist ruff sae-lens sentence-transformers tensorboard "moto[s3]" flask flask-cors "triton; sys_platform == 'linux'" types-openpyxl types-regex
	$(BIN)/pip install -q -c constraints.txt --no-deps neurox  # it pins old packages that it runs without
	micromamba create -qy -p $(CURDIR)/.venv/minio -c conda-forge minio-server || echo "Without MinIO, the tests will use moto."
	touch $@

# The machine's own Python of that version, or else conda-forge's.
.PRECIOUS: build/python%/bin/python
build/python%/bin/python:
	python$* -m venv build/python$* 2>/dev/null || micromamba create -qy -p $(CURDIR)/build/python$* -c conda-forge python=$* pip

build/arm/ready.stamp: tests/platforms/arm_setup.sh pyproject.toml constraints.txt
	PYTHON=$(PYTHON) tests/platforms/arm_setup.sh build/arm
	touch $@
