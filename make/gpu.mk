# These use the packages that $(PYTHON) already has, and no network. docs/backends.md lists what they need.
GPU_SITE := $(abspath build/gpu/site)
GPU_PYTHON := PYTHONPATH=$(GPU_SITE)$(if $(PYTHONPATH),:$(PYTHONPATH)) $(PYTHON)

.PHONY: test-gpu bench-gpu

test-gpu: build/gpu/installed
	GRADLOOM_TEST_GPU=1 OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest tests/cuda -q --numprocesses $(JOBS) --maxprocesses 12 \
	  -p no:benchmark --durations 5 $(ARGS)

bench-gpu: build/gpu/installed
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

build/gpu/installed: $(PACKAGE_FILES)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target $(GPU_SITE) \
	  -Cbuild-dir=build/gpu/cmake .
	touch $@
