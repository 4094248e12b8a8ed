PYTHON ?= python3
FOLDERS := api checkpoints cli client comms configs kernels trainer
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: install demo test test-peer test-all lint bench peer soak

# Where Python may not write bytecode itself, every rank would compile our source afresh.
install: .venv/.synced
	$(BIN)/python -m compileall -q $(FOLDERS)

$(UV):
	$(PYTHON) -m pip install --quiet --target .tools uv

# --inexact keeps PyTorch, which is outside the lock file.
.venv/.synced: pyproject.toml uv.lock | $(UV)
	$(UV) sync --frozen --inexact --python $(PYTHON)
	touch $@

demo: install
	$(BIN)/fusefleet train configs/recipes/demo.yaml --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: install
	$(BIN)/pytest -m "not peer" -n 2 --dist loadfile $(ARGS)

# pip, because uv would take a CUDA build even where pip is set up to find the CPU one.
peer: install
	$(BIN)/python -c "import torch" 2>/dev/null || $(PYTHON) -m pip --python $(BIN)/python install --quiet torch==2.13.0

test-peer: peer
	$(BIN)/pytest -m peer $(ARGS)

test-all: peer
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# mypy needs the folders under one name.
lint: install
	mkdir -p .tools/src/fusefleet
	for folder in $(FOLDERS); do ln -sfn ../../../$$folder .tools/src/fusefleet/$$folder; done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: install
	$(BIN)/python -m tests.soak $(ARGS)

bench: peer
	$(BIN)/python -m benchmarks.steps $(ARGS)
