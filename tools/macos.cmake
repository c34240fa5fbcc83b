# Builds for macOS on Arm with the clang, libc++ and linker of the ziglang package, which `python` must have.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_CXX_COMPILER python -m ziglang c++ -target aarch64-macos.14.0)
# Zig would otherwise add debug information and UBSan.
set(CMAKE_CXX_FLAGS_INIT "-g0 -fno-sanitize=undefined")
set(CMAKE_CXX_ARCHIVE_CREATE "python -m ziglang ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")
# CMake asks for one, though only shared libraries need it.
set(CMAKE_INSTALL_NAME_TOOL false)
