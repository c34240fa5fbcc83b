# The core and its C++ tests for other systems. docs/platforms.md says what each target shows.
.PHONY: test-neon

# $(call from_debian,PROGRAMS,PACKAGES) installs the packages, unless the programs are there.
from_debian = @$(foreach program,$(1),command -v $(program) >/dev/null &&) true || \
  { apt-get update -qq && apt-get install -y -qq --no-install-recommends $(2); } || \
  { echo "This needs Debian's $(2): install them as root." >&2; exit 1; }

# The first processor has the instruction sdot, and the second lacks it.
test-neon: $(VENV)/tools doctest
	$(call from_debian,aarch64-linux-gnu-g++ qemu-aarch64,g++-aarch64-linux-gnu qemu-user)
	$(CMAKE_TESTS) -B build/neon --toolchain $(abspath tools/aarch64.cmake)
	$(BIN)/cmake --build build/neon
	QEMU_CPU=neoverse-n1 $(BIN)/ctest --test-dir build/neon --output-on-failure --parallel $(JOBS)
	QEMU_CPU=cortex-a53 $(BIN)/ctest --test-dir build/neon --output-on-failure --parallel $(JOBS) -R 'transformer|allocation'
