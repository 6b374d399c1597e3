export VLLM_NO_USAGE_STATS = 1
export VLLM_HOST_IP = 127.0.0.1
export GLOO_SOCKET_IFNAME = lo
# A day. With more than 24 days, the hub's HTTP client overflows when it waits for a connection.
export HF_HUB_ETAG_TIMEOUT = 86400
# pip is told to compile nothing, so Python must keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: attention-libraries env env-native example frameworks gpu-check lint test test-attention test-core test-dashboard test-matrix test-models-native test-models-official test-native test-official test-s3

env: .venv/.kvblend
env-native: .venv-native/.kvblend

.venv/.vllm: tools/make_env.sh .python-version
	tools/make_env.sh official .venv
	touch $@

.venv-native/.vllm: tools/make_env.sh .python-version
	tools/make_env.sh native .venv-native
	touch $@

%/.kvblend: %/.vllm pyproject.toml
	$*/bin/pip install --quiet --no-compile --no-warn-conflicts --editable '.[dev]'
	touch $@

frameworks: .venv/.frameworks

.venv/.frameworks: .venv/.kvblend
	.venv/bin/pip install --quiet --no-compile --no-warn-conflicts --group frameworks
	touch $@

attention-libraries: build/attention-libraries/.fetched

build/attention-libraries/.fetched: tools/fetch_attention_libraries.sh | env
	$< .venv/bin/python $(@D)
	touch $@

build/arctic-inference/.built: tools/build_arctic_inference.sh | env-native
	$< .venv-native/bin/python $(@D)
	touch $@

example: env
	.venv/bin/python examples/blend.py $(ARGS)

# On a CUDA machine, in any Python that has kvblend, transformers, aiohttp and pytest. Each part runs
# even after another has failed. `vllm serve` is timed if vLLM is installed.
gpu-check: PYTHON ?= python3
gpu-check:
	status=0; \
	$(PYTHON) -m pytest -q -m gpu --confcutdir=tests/attention tests/attention || status=1; \
	$(PYTHON) -m benchmarks.serve $(SERVE_ARGS) || status=1; \
	$(PYTHON) benchmarks/gpu.py $(ARGS) || status=1; \
	exit $$status

lint: env
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/deptry kvblend backends connectors

test:
	tools/ensure_redis.sh
	$(MAKE) --jobs=2 env env-native attention-libraries
	$(MAKE) --jobs=2 --keep-going --output-sync=target test-official test-native test-core test-attention \
		test-models-official test-models-native lint

# Engine tests run in both test environments, one core each. The rest run in the one with the newer libraries.
test-official test-native test-core test-attention test-models-official test-models-native: export OMP_NUM_THREADS = 1

ENGINE_MARKERS = 'vllm and not matrix and not s3 and not prometheus'
# A stopped engine keeps some memory, so the tests that start the most have processes of their own.
MODEL_TESTS = $(patsubst %,tests/connectors/vllm/test_%.py,families hybrid_cache lora models speculation)

test-official: env
	.venv/bin/pytest -m $(ENGINE_MARKERS) $(MODEL_TESTS:%=--ignore=%) $(ARGS)

test-native: env-native
	.venv-native/bin/pytest -m $(ENGINE_MARKERS) $(MODEL_TESTS:%=--ignore=%) $(ARGS)

test-models-official: env
	.venv/bin/pytest -m $(ENGINE_MARKERS) $(MODEL_TESTS) $(ARGS)

test-models-native: env-native
	.venv-native/bin/pytest -m $(ENGINE_MARKERS) $(MODEL_TESTS) $(ARGS)

test-core: env
	.venv/bin/pytest -m 'not vllm and not s3 and not matrix' --ignore tests/attention $(ARGS)

test-attention: attention-libraries
	.venv/bin/pytest -m 'not vllm' tests/attention $(ARGS)

# Every model family and engine feature in both environments. It is not part of `make test`.
test-matrix: export OMP_NUM_THREADS = 1
test-matrix: env env-native frameworks build/arctic-inference/.built
	.venv/bin/pytest -m matrix $(ARGS)
	PYTHONPATH=$(CURDIR)/build/arctic-inference .venv-native/bin/pytest -m 'matrix and vllm' $(ARGS)

# The next two are not part of `make test`. Each installs its server unless that is on PATH.
test-s3: export PATH := $(PATH):$(CURDIR)/build/minio/bin
test-s3: env
	tools/ensure_redis.sh
	tools/ensure_conda_program.sh minio minio-server $(CURDIR)/build/minio
	.venv/bin/pytest -m s3 $(ARGS)

test-dashboard: export PATH := $(PATH):$(CURDIR)/build/prometheus/bin
test-dashboard: env
	tools/ensure_conda_program.sh prometheus prometheus $(CURDIR)/build/prometheus
	.venv/bin/pytest -m prometheus $(ARGS)
