# Tests against other software: the oldest dependencies that are allowed, and llama.cpp.
.PHONY: test-floors test-llm

# They need neither PyTorch nor JAX, and between them use every dependency that they install but huggingface_hub.
FLOOR_TESTS := tests/files $(addprefix tests/test_,cli.py floors.py promises.py) \
  $(addprefix tests/examples/test_,cifar10.py mnist.py photos.py) \
  $(addprefix tests/language/test_,tokenizer.py training_examples.py)
FLOOR_PIP := $(PY) -m pip --python .venv-floors/bin/python install --quiet --no-compile

test-floors: $(VENV)/installed .venv-floors/pinned
	$(FLOOR_PIP) --force-reinstall --no-deps build/wheel/*.whl
	GRADLOOM_DATA= OMP_NUM_THREADS=1 .venv-floors/bin/python -m pytest -q $(FLOOR_TESTS) $(ARGS)

.venv-floors/pinned: pyproject.toml tools/floors.py | $(VENV)/tools
	$(PYTHON) -m venv --clear --without-pip .venv-floors
	$(PY) tools/floors.py onnx plot images llm mpi > $@
	$(FLOOR_PIP) --only-binary :all: --requirement $@ pytest mpich

LLAMA_CPP ?= .venv-llama/bin

test-llm: $(VENV)/installed $(LLAMA_CPP)/llama-perplexity
	LLAMA_CPP=$(abspath $(LLAMA_CPP)) $(PY) -m pytest -q tests/llm $(ARGS)

.venv-llama/bin/llama-perplexity:
	@command -v micromamba >/dev/null || \
	  { echo "Install micromamba, or give LLAMA_CPP=DIR, a folder with llama.cpp's programs." >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(abspath .venv-llama) --channel conda-forge 'llama.cpp=9222=cpu*'
