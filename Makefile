PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install

.PHONY: demo test test-gpu quick lint wheel

demo: .venv/installed
	$(BIN)/labelprobe perturb --out out/demo

# Most tests expect a CPU's exact repeats, so a GPU is hidden from them.
test: .venv/installed-dev
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

test-gpu: .venv/installed-dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU.")'
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m gpu

# What needs little or no training: data, the scan, tokens, the fast path and the statistics.
quick: .venv/installed-dev
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m 'not pretrained' \
	tests/test_data*.py tests/test_scan.py tests/test_layouts.py tests/test_encoding.py tests/test_forward.py tests/test_statistics.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Built from the source archive, and tried outside the checkout.
wheel: .venv/installed-dev
	rm -rf dist
	$(BIN)/python -m build --outdir dist . > /dev/null
	place=$$(mktemp -d) && trap 'rm -rf "$$place"' EXIT \
	&& $(BIN)/pip install -q --no-deps --target "$$place" dist/*.whl \
	&& cd "$$place" && PYTHONPATH="$$place" $(CURDIR)/$(BIN)/python $(CURDIR)/tests/installed.py "$$place"

# torch goes first and alone, so that no other package pulls in another build of it.
.venv/installed-torch: constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	touch $@

.venv/installed: .venv/installed-torch pyproject.toml
	$(INSTALL) -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) -q -c constraints.txt -e '.[dev]'
	touch $@
