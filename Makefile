PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := python -m pytest -n 2 --dist worksteal
MAIN := -m 'not slow and not services'
OUR_LOGIC := faults versions manual scale test_reruns.py test_random_edits.py test_random_pipeline_edits.py \
	test_code_versions.py test_costs.py test_workers.py
LOWEST := $(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct --editable

.PHONY: install demo ui test test-slow test-services services-s3 services-other test-lowest bench bench-large lint reference constraints

install: $(VENV)/.with-dev

# `.with-NAME` says that the package is installed with the extra NAME.
$(VENV)/.with-%: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[$*]'
	touch $@

demo: $(VENV)/.with-demo
	$(BIN)/embedding-assets demo

ui: $(VENV)/.with-demo
	PATH="$(abspath $(BIN)):$$PATH" dagster dev

test: install
	$(BIN)/$(PYTEST) $(MAIN)

# Daemons, a browser, killed processes, large models and installs from scratch. Needs Chromium.
test-slow: install
	$(BIN)/$(PYTEST) -m slow

# Real Ray, SeaweedFS (`weed`) and PostgreSQL, on loopback. Linux only. The tests mostly wait, so two
# halves run at once, each in its own network namespace, where no port is taken by the other.
test-services: install
	$(MAKE) --jobs 2 --keep-going --output-sync services-s3 services-other

services-s3: HALF := test_s3
services-other: HALF := not test_s3
services-s3 services-other:
	unshare --net $$([ "$$(id -u)" = 0 ] || echo --map-current-user --keep-caps) \
		sh -c 'ip link set lo up && $(BIN)/python -m pytest -m services -k "$(HALF)" --durations 5'

# `make test` on the lowest versions that pyproject.toml allows: first with no extra, then the tests
# that need one. Slow suites that test our own bookkeeping more than any library are left out.
test-lowest: install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-lowest
	$(LOWEST) '.[test]'
	.venv-lowest/bin/$(PYTEST) $(MAIN) $(OUR_LOGIC:%=--ignore tests/%)
	$(LOWEST) '.[test,heic,latents,video]'
	.venv-lowest/bin/$(PYTEST) $(MAIN) -k 'vae or lumina or kohya or bucket or heic or released or heif or test_decoding'

# Daft and img2dataset need other versions of our dependencies.
.venv-daft:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet --disable-pip-version-check daft numpy pillow

.venv-img2dataset:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet --disable-pip-version-check img2dataset

# The count of S3 requests needs SeaweedFS (`weed`).
bench: install .venv-daft .venv-img2dataset
	$(BIN)/python -m pip install --quiet --disable-pip-version-check py-spy
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.scan
	$(BIN)/python -m benchmarks.versions
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.segments
	$(BIN)/python -m benchmarks.duplicates
	$(BIN)/python -m benchmarks.subsets
	$(BIN)/python -m pytest -q -s -m services -k few_requests | grep Requests

# It takes about 70 minutes on two cores, and 20 GB of disk.
bench-large: install
	$(BIN)/python -m benchmarks.scale 20000000

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes docs/reference and the JSON Schema again, after an option or its docstring has changed.
reference: install
	$(BIN)/python -m tools.reference

# Pins what is installed, but for torch's own CUDA libraries, which differ by platform.
constraints:
	echo '# The versions that `make` installs and CI tests. `make constraints` rewrites this file.' > constraints.txt
	$(BIN)/python -m pip list --format freeze --exclude-editable \
		| grep -viE '^(nvidia-|cuda-|triton=|pip=|uv=|py-spy=)' >> constraints.txt
