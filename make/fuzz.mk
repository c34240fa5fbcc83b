# Fuzzes the reader of saved graphs, and the graphs that it lets through, with libFuzzer.
.PHONY: fuzz-graphs

FUZZ_SECONDS ?= 1200
CLANG ?= $(firstword $(shell command -v clang++-19) clang++)

fuzz-graphs: $(VENV)/installed
	@command -v $(CLANG) >/dev/null || \
	  { echo "This needs Debian's clang-19 and libclang-rt-19-dev: install them with apt-get." >&2; exit 1; }
	$(BIN)/cmake -S . -B build/fuzz -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=$(CLANG) -DGRADLOOM_UNITY=ON \
	  -DGRADLOOM_FUZZ=ON
	$(BIN)/cmake --build build/fuzz
	cd tests && $(PY) -m support.saved_graphs ../build/fuzz/corpus
	build/fuzz/cpp/graph_fuzzer -max_total_time=$(FUZZ_SECONDS) -max_len=16384 -timeout=20 -malloc_limit_mb=64 \
	  -artifact_prefix=build/fuzz/ $(ARGS) build/fuzz/corpus
