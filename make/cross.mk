# The core and its C++ tests for other systems. docs/platforms.md says what each target shows.
.PHONY: test-neon test-cross test-windows test-macos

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

test-cross: test-windows test-macos

# Wine's own setup would otherwise offer to download .NET and a browser, and add menus to the desktop.
test-windows: export WINEDLLOVERRIDES := mscoree,mshtml,winemenubuilder.exe=
test-windows: export WINEPREFIX := $(abspath build/wine)
test-windows: export WINEDEBUG := -all
test-windows: $(VENV)/tools doctest
	$(call from_debian,x86_64-w64-mingw32-g++-posix wine,g++-mingw-w64-x86-64-posix wine wine64)
	$(CMAKE_TESTS) -B build/windows --toolchain $(abspath tools/windows.cmake)
	$(BIN)/cmake --build build/windows
	wine wineboot >/dev/null
	$(BIN)/ctest --test-dir build/windows --output-on-failure --parallel $(JOBS)

# Zig has a cache of its own, which also holds the libc++ that it compiles.
test-macos: export ZIG_GLOBAL_CACHE_DIR := $(abspath build/zig)
test-macos: export ZIG_LOCAL_CACHE_DIR := $(abspath build/zig)
test-macos: $(VENV)/cross doctest
	$(CMAKE_TESTS) -B build/macos --toolchain $(abspath tools/macos.cmake) -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_COMPILER_LAUNCHER=
	$(BIN)/cmake --build build/macos
