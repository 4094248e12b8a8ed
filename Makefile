PYTHON ?= python3
FOLDERS := api checkpoints cli client comms configs kernels pytorch trainer
UV := .tools/bin/uv
BIN := .venv/bin
PACKAGES := chromium curl dataset-fashion-mnist iproute2 jq munge openmpi-bin openssh-server slurm-wlm systemd

.PHONY: install demo test test-peer test-all test-long docs lint bench peer soak system-packages compose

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

# Three at a time even on two cores, since many tests spend much of their time waiting.
test: install
	$(BIN)/pytest -m "not peer and not long" -n 3 --dist loadfile $(ARGS)

# pip, because uv would take a CUDA build even where pip is set up to find the CPU one.
peer: install
	$(BIN)/python -c "import torch" 2>/dev/null || $(PYTHON) -m pip --python $(BIN)/python install --quiet torch==2.13.0

# What some tests skip without. This one needs Debian and root.
system-packages:
	dpkg -s $(PACKAGES) >/dev/null 2>&1 || { apt-get update -qq && \
	  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(PACKAGES); }

# From conda-forge, since Debian 12 has only version 1.
compose:
	test -x .tools/compose/bin/docker-compose || \
	  micromamba create --quiet --yes --prefix $(CURDIR)/.tools/compose --channel conda-forge docker-compose

test-peer: peer
	$(BIN)/pytest -m peer $(ARGS)

test-all: peer
	$(BIN)/pytest -m "not long" -n 3 --dist loadfile $(ARGS)

test-long: peer
	$(BIN)/pytest -m long $(ARGS)

# The manual's tables of spec keys and flags.
docs: install
	$(BIN)/python -m tests.manual.tables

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
