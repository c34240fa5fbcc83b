# Each target sets up what it needs, in .venv-* and build/. docs/development.md describes them.
PYTHON := $(or $(PYTHON),$(shell command -v python3))
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
# For `make mnist`: the model, and a folder with MNIST's four files. Without one, it uses the bundled digits.
MODEL ?= mnist-fc
MNIST ?= $(if $(GRADLOOM_DATA),$(GRADLOOM_DATA)/mnist)
# For `make reply` and `make chat`: a GGUF file, or a Hugging Face folder or name.
LLM ?= HuggingFaceTB/SmolLM2-135M-Instruct
export QUESTION ?= What is the capital of France?
# Goes to the benchmark, to pytest, or to the language model's command.
ARGS ?=

VENV := .venv-test
BIN := $(abspath $(VENV))/bin
PY := $(BIN)/python
export PATH := $(BIN):$(PATH)
# Packages are installed without bytecode, so each process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
endif

CPP_FILES := $(shell find cpp python -name '*.cpp' -o -name '*.c' -o -name '*.h' -o -name '*.inc' -o -name '*.cuh')
PACKAGE_FILES := pyproject.toml CMakeLists.txt cpp/CMakeLists.txt \
  $(shell find cpp/gradloom python examples -type f -not -path '*/__pycache__/*')
CMAKE_TESTS := $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DGRADLOOM_TESTS=ON -DGRADLOOM_UNITY=ON -DGRADLOOM_WERROR=ON \
  -DCMAKE_INCLUDE_PATH=$(abspath build/doctest/usr/include)

.PHONY: mnist reply chat check test lint types test-cpp test-python test-wheel test-git-install fuzz \
  bench format stub doctest clean
.NOTPARALLEL:
.DELETE_ON_ERROR:

mnist_files = $(if $(MNIST),$(foreach part,images labels,$(firstword $(wildcard $(MNIST)/$(1)-$(part)*) $(MNIST)/$(1)-$(part))))
mnist: .venv-run/installed
	.venv-run/bin/mnist-train $(MODEL) $(MODEL).gguf $(call mnist_files,train)
	.venv-run/bin/mnist-eval $(MODEL).gguf $(call mnist_files,t10k)

reply: .venv-run/llm
	.venv-run/bin/gradloom generate $(LLM) "$$QUESTION" --chat $(ARGS)

chat: .venv-run/llm
	.venv-run/bin/gradloom chat $(LLM) $(ARGS)

# A part of every layer's tests. Left out are those that use much memory, compile for CUDA or import much.
QUICK_TESTS := $(addprefix tests/,ops frontend files tools nn/test_nn.py cpu/test_unusual_graphs.py \
  cuda/test_cuda_dlpack.py onnx/test_onnx_import.py training/test_data.py training/test_fit.py test_cli.py \
  language/test_tokenizer.py test_promises.py) $(addprefix --ignore=tests/frontend/test_,memory.py robustness.py) \
  -k 'not jax and not steps_follow_pytorch'

check: lint build/check-site/installed
	PYTHONPATH=$(abspath build/check-site) GRADLOOM_DATA= OMP_NUM_THREADS=1 \
	  $(PY) -m pytest -q --numprocesses 2 --dist worksteal $(QUICK_TESTS) $(ARGS)

test: lint types test-python test-wheel

lint: $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(PY) tools/check_layers.py

types: $(VENV)/installed
	mkdir -p build/path && ln -sfn ../../examples build/path/gradloom_examples
	MYPYPATH=build/path $(BIN)/mypy -p gradloom -p gradloom_examples
	$(BIN)/mypy tools
	$(PY) tools/core_stub.py --check

test-cpp: $(VENV)/tools doctest
	$(CMAKE_TESTS) -B build/sanitized -DCMAKE_BUILD_TYPE=None -DGRADLOOM_SANITIZE=ON -DGRADLOOM_WIDE_VECTORS=ON
	$(BIN)/cmake --build build/sanitized
	$(BIN)/ctest --test-dir build/sanitized --output-on-failure --parallel $(JOBS)

test-python: $(VENV)/installed $(VENV)/vision/installed
	OMP_NUM_THREADS=1 $(PY) -m pytest -q --numprocesses 2 --dist worksteal --durations 10 $(ARGS)

test-wheel: $(VENV)/installed
	$(PY) tools/check_install.py build/wheel/*.whl

test-git-install: $(VENV)/tools
	$(PY) tools/check_install.py git+file://$(CURDIR)

fuzz: $(VENV)/installed
	cd tests && $(PY) -m support.random_graphs --count 10000

bench: $(VENV)/installed $(VENV)/peers
	$(PY) -m benchmarks.run $(ARGS)

format: $(VENV)/tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP_FILES)

stub: $(VENV)/installed
	$(PY) tools/core_stub.py

doctest:
	tools/find_doctest.sh build/doctest

clean:
	rm -rf build $(VENV) .venv-run .venv-floors .venv-llama .venv-wasm

.venv-run/installed: $(PACKAGE_FILES)
	$(PYTHON) -m venv .venv-run
	@echo "Compiling gradloom, which takes a few minutes."
	.venv-run/bin/python -m pip install --quiet .
	touch $@

# gradloom is installed already, so this only adds the extra.
.venv-run/llm: .venv-run/installed
	.venv-run/bin/python -m pip install --quiet 'gradloom[llm]'
	touch $@

$(VENV)/tools: pyproject.toml
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet 'pip>=25.1'
	$(PY) -m pip install --quiet --no-compile --group tools
	touch $@

$(VENV)/test $(VENV)/peers $(VENV)/cross: $(VENV)/%: $(VENV)/tools
	$(PY) -m pip install --quiet --no-compile --group $*
	touch $@

$(VENV)/vision/installed: $(VENV)/test
	$(PY) -m pip install --quiet --no-compile --no-deps --upgrade --target $(@D) --group vision
	touch $@

$(VENV)/dependencies: $(VENV)/test
	$(PY) tools/floors.py onnx plot images llm mpi | sed 's/==/>=/' > $@
	$(PY) -m pip install --quiet --no-compile --requirement $@

# Built from the checkout in a folder that stays, so only what has changed is compiled again.
build/check-site/installed: $(VENV)/dependencies $(PACKAGE_FILES)
	$(PY) -m pip install --quiet --no-compile --no-deps --no-build-isolation --upgrade --target $(@D) \
	  -Cbuild-dir=build/check -Ccmake.define.GRADLOOM_WERROR=ON .
	touch $@

# The Python tests run on what users get: a wheel that is built from the source distribution.
$(VENV)/installed: $(VENV)/test $(PACKAGE_FILES)
	rm -rf build/sdist build/wheel
	$(PY) -m build --no-isolation --sdist --outdir build/sdist
	tar -xzf build/sdist/*.tar.gz -C build/sdist --strip-components 1
	$(PY) -m build --no-isolation --wheel --outdir build/wheel -Cbuild-dir=build -Ccmake.define.GRADLOOM_WERROR=ON \
	  build/sdist
	$(PY) -m pip install --quiet --force-reinstall --no-deps build/wheel/*.whl
	$(PY) -m pip install --quiet --no-compile "$$(ls build/wheel/*.whl)[onnx,plot,images,llm,mpi]"
	touch $@

-include make/gpu.mk
include make/compatibility.mk
include make/cross.mk
include make/fuzz.mk
include make/web.mk
