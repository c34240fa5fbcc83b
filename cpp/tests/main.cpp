// With Zig's headers for macOS, this defines nothing once <cmath> has been read.
#include <cfloat>

#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>
