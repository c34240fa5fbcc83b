# The WebAssembly module, its tests, and the page that uses it. docs/web.md describes them.
.PHONY: wasm mnist-web test-web bench-wasm chromium

WASM_TOOLS := $(abspath .venv-wasm)
WASM_LIMIT := 600000
# An Emscripten on the PATH comes before conda-forge's, which has to be told of its Python.
EMCMAKE ?= $(or $(shell command -v emcmake),$(WASM_TOOLS)/bin/emcmake)
ifeq ($(EMCMAKE),$(WASM_TOOLS)/bin/emcmake)
wasm: .venv-wasm/installed
wasm: export PATH := $(PATH):$(WASM_TOOLS)/bin
wasm: export EMSDK_PYTHON := $(WASM_TOOLS)/bin/python3
endif
WEB_PYTHON := GRADLOOM_WASM=$(abspath build/wasm) NODE_BIN=$(WASM_TOOLS)/bin OMP_NUM_THREADS=1 $(PY)

wasm: $(VENV)/tools
	test -f build/wasm/build.ninja || $(EMCMAKE) $(BIN)/cmake -S . -B build/wasm -G Ninja --log-level=WARNING -DGRADLOOM_UNITY=ON
	EMCC_CORES=$(JOBS) $(BIN)/cmake --build build/wasm
	@bytes=$$(gzip -c build/wasm/gradloom.mjs build/wasm/gradloom.wasm | wc -c); \
	  echo "build/wasm/gradloom.mjs and gradloom.wasm take $$bytes bytes gzipped; the limit is $(WASM_LIMIT)."; \
	  test $$bytes -lt $(WASM_LIMIT)

mnist-web: wasm .venv-run/installed
	.venv-run/bin/mnist-web --wasm build/wasm $(if $(MNIST),--data $(MNIST)) $(ARGS)

test-web: wasm .venv-wasm/installed $(VENV)/installed $(VENV)/web chromium
	$(WEB_PYTHON) -m pytest -q --numprocesses 2 --dist loadfile --durations 5 tests/web $(ARGS)

bench-wasm: wasm .venv-wasm/installed $(VENV)/installed
	$(WEB_PYTHON) -m benchmarks.wasm $(ARGS)

.venv-wasm/installed:
	@command -v micromamba >/dev/null || \
	  { echo "This installs Emscripten, Node and TypeScript from conda-forge, and needs micromamba for it." >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(WASM_TOOLS) --channel conda-forge emscripten=4.0.9 nodejs=26 typescript=5.9
	touch $@

$(VENV)/web: $(VENV)/tools
	$(PY) -m pip install --quiet --no-compile --group web
	touch $@

chromium:
	$(call from_debian,chromium,chromium)
