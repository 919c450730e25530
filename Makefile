# make tokenize [CONFIG=file.toml] [STAGE=run|clean|window|tokenize] [OUT=dir] [ARGS="flags"]
# make status | check | retry | cancel | report [CONFIG=file.toml | OUT=dir] [ARGS="flags"]
# make debug FILE=path [CONFIG=file.toml] [ARGS="flags"]
# make example [ARGS="flags"]
# make bench [DATA=dir]
# make test | test-manual | test-slurm | test-aarch64 | lint

PYTHON ?= python3
VENV ?= .venv
STAGE ?= run
BIN := $(VENV)/bin

# Paths reach the shell as variables, so that spaces, quotes and $ in them stay text.
$(foreach name,CONFIG OUT FILE DATA,$(eval override $(name) := $$(value $(name))))
export CONFIG OUT FILE DATA
DEMO := configs/demo.toml
RUN_DIR = "$${OUT:-$$($(BIN)/python -P -m posetok output-dir "$${CONFIG:-$(DEMO)}")}"

.PHONY: tokenize status check retry cancel report debug bench example test test-manual test-slurm test-aarch64 lint
.NOTPARALLEL:

tokenize: $(VENV)/.has-core
	$(if $(CONFIG),,@$(BIN)/posetok demo outputs/demo/tracks >/dev/null)
	$(BIN)/posetok $(STAGE) --config "$${CONFIG:-$(DEMO)}" $(if $(OUT),--output-dir "$$OUT") $(ARGS)

status check retry cancel report: $(VENV)/.has-core
	@out=$(RUN_DIR) && $(BIN)/posetok $@ $(if $(and $(CONFIG),$(filter retry,$@)),--config "$$CONFIG") $(ARGS) -- "$$out"

debug: $(VENV)/.has-plot
	@$(BIN)/posetok inspect --debug $(if $(CONFIG),--config "$$CONFIG") $(ARGS) -- "$${FILE:?name the file: make debug FILE=path}"

bench: $(VENV)/.has-test
	$(BIN)/python benchmarks/quality.py $(if $(DATA),"$$DATA") --output-dir outputs/bench

example: $(VENV)/.has-example
	$(BIN)/python examples/text_to_motion.py $(ARGS)

# EXTRAS=interop adds torch, megatron-core and datasets, whose tests are otherwise skipped.
test: $(VENV)/.has-test $(EXTRAS:%=$(VENV)/.has-%)
	$(BIN)/pytest -n auto --maxprocesses 8 $(ARGS)

test-manual: $(VENV)/.has-test $(VENV)/.has-interop
	$(BIN)/pytest -m manual -n auto --maxprocesses 8 tests/test_docs.py $(ARGS)

# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-slurm: $(VENV)/.has-test
	$(BIN)/pytest -m slurm -n 4 tests/executors/slurm $(ARGS)

# Needs Debian's qemu-user. The first run downloads aarch64 Python and wheels, and compiles slowly.
test-aarch64:
	PYTHON=$(PYTHON) .ci/aarch64 $(ARGS)

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "posetok needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".$(if $(filter-out core,$*),[$*])"
	@$(BIN)/python -m compileall -q pipeline
	@touch $@
