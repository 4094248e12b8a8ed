PYTHON ?= python3
FOLDERS := api checkpoints cli client comms configs external inference kernels pytorch run_folder system trainer
UV := .tools/bin/uv
BIN := .venv/bin
PACKAGES := chromium curl dataset-fashion-mnist iproute2 jq munge openmpi-bin openssh-server slurm-wlm systemd
# Left to `test-all`: what needs a browser, a cluster or a fresh install, the manual's examples, fuzzers and faults.
SLOW := dashboard soak test_install.py manual/test_examples.py api/test_launchers.py api/test_external.py \
  api/test_fuzz.py trainer/test_hosts.py trainer/test_slow_links.py operators/test_properties.py \
  trainer/test_random_graphs.py cli/test_bench.py api/test_crashes.py api/test_restart.py \
  api/test_fleets.py sweeps/test_running.py cli/test_sweeps.py trainer/test_faults.py
ARM := $(CURDIR)/.tools/aarch64
ARM_APT := apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache=$(ARM)/apt \
  -o Dir::State=$(ARM)/apt -o Dir::State::status=$(ARM)/apt/status -o APT::Sandbox::User=root

.PHONY: install demo test test-peer test-all test-long test-aarch64 docs lint bench peer soak system-packages compose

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
	$(BIN)/pytest -m "not peer and not long" $(addprefix --ignore=tests/,$(SLOW)) -n 3 --dist loadfile $(ARGS)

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

test-long: peer test-aarch64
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

soak: peer
	$(BIN)/python -m tests.soak $(ARGS)

bench: peer
	$(BIN)/python -m benchmarks.steps $(ARGS)

# Debian's Python for Arm, unpacked and not installed, and the locked wheels that the kernels need. Installing qemu needs root.
$(ARM)/.made: uv.lock tests/kernels/neoverse-v1.cpuinfo | $(UV)
	command -v qemu-aarch64 || { apt-get update -qq && apt-get install -y -qq --no-install-recommends qemu-user; }
	rm -rf $(ARM) && mkdir -p $(ARM)/apt/lists/partial $(ARM)/apt/archives/partial && touch $(ARM)/apt/status
	$(ARM_APT) update
	$(ARM_APT) install -y --download-only --no-install-recommends python3.11 libstdc++6
	for package in $(ARM)/apt/archives/*.deb; do dpkg -x $$package $(ARM); done
	$(UV) export --quiet --frozen --no-hashes --no-emit-project --output-file $(ARM)/locked.txt
	$(UV) pip install --quiet --compile-bytecode --target $(ARM)/wheels --constraints $(ARM)/locked.txt --python $(PYTHON) \
	  --python-version 3.11 --python-platform aarch64-manylinux_2_28 filelock llvmlite ml-dtypes numpy platformdirs
	$(PYTHON) -m compileall -q $(ARM)/usr/lib/python3.11
	install -D -m 644 tests/kernels/neoverse-v1.cpuinfo $(ARM)/proc/cpuinfo
	rm -rf $(ARM)/apt && touch $@

test-aarch64: install $(ARM)/.made
	$(BIN)/pytest tests/kernels -m "not long" --aarch64=$(ARM) $(ARGS)
