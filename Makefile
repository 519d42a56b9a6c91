PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup compiled demo quick test lint docs checks soak bench gpu

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt constraints-oldest.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[train,sdk,dev]'
	rm -rf .venv/oldest
	$(BIN)/pip install --quiet --no-compile --no-deps --target .venv/oldest --requirement constraints-oldest.txt
	@# On all cores, where pip would use one. Like pip, it passes over the files that are meant for another Python.
	$(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib .venv/oldest || true
	touch $@

demo: setup
	$(BIN)/launch local job_specs/mnist.yaml --engine process

# As pip does for an installed package. Where Python may not write bytecode, each command would compile it again.
compiled: setup
	$(BIN)/python -m compileall -q launcher entrypoints tests/support

# For the edit loop. A test that starts a job without the marker `job` fails, so this selection stays true.
quick: lint compiled
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m 'not (job or lengthy or slow)' --quiet

# Three workers also on two cores, since many tests wait for a timer.
test: compiled
	$(BIN)/pytest --numprocesses 3 --dist loadfile -ra

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the parts of docs/ that are generated from the code.
docs: setup
	$(BIN)/python -m scripts.generate_docs

# The learning checks and drills. CHECK_DATA names the folder of real data: see docs/architecture.md.
checks: compiled
	$(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M --include '*.json' --include '*.safetensors'
	$(BIN)/hf download --quiet timm/resnet18.a1_in1k model.safetensors
	$(BIN)/pytest -m slow -k 'not soak' -ra -s

soak: compiled
	$(BIN)/pytest -m slow -k soak -ra -s

# `make bench ONLY="shards tokens"` runs some.
bench: compiled .venv/peers/installed
	$(BIN)/python -m benchmarks $(ONLY)

.venv/peers/installed: constraints-bench.txt | setup
	rm -rf .venv/peers
	$(BIN)/pip install --quiet --no-deps --target .venv/peers --requirement constraints-bench.txt
	touch $@

# `make gpu BIN=FOLDER` takes the Python in that folder as it is, for a machine that can install nothing.
gpu: $(if $(filter file,$(origin BIN)),compiled)
	$(BIN)/python scripts/gpu.py
