// The layer over the operating system.
#include "gradloom/core/system.h"

#include <fstream>

#include "helpers.h"

namespace gradloom::testing {
namespace {

std::filesystem::path empty_folder(const std::string& name) {
  std::filesystem::remove_all(name);
  std::filesystem::create_directory(name);
  return std::filesystem::absolute(name);
}

std::string mapped_text(const std::filesystem::path& path) {
  const os::MappedFile file = os::map_file(path);
  CHECK(reinterpret_cast<uintptr_t>(file.data.get()) % 64 == 0);
  return std::string(reinterpret_cast<const char*>(file.data.get()), file.bytes);
}

TEST_CASE("pages start as zeros, and can be written again after they are discarded") {
  constexpr int64_t kBytes = 3 << 20;
  CHECK(os::memory_capacity() > kBytes);
  auto* const pages = static_cast<char*>(os::reserve_pages(kBytes));
  REQUIRE(pages != nullptr);
  CHECK(pages[kBytes - 1]++ == 0);
  CHECK(os::discard_pages(pages, kBytes));
  pages[kBytes - 1] = 7;
  os::release_pages(pages, kBytes);
  CHECK(os::reserve_pages(int64_t{1} << 62) == nullptr);
}

TEST_CASE("a file is replaced whole or not at all") {
  const std::filesystem::path folder = empty_folder("replaced"), path = folder / u8"w\u00e9ights \u4e00";
  for (const std::string content : {"", "one\n", "two\r\n\x1a and more"}) {
    os::replace_file(path, [&](std::ostream& stream) { stream << content; });
    CHECK(mapped_text(path) == content);
    CHECK_THROWS_AS(os::replace_file(path, [](std::ostream& stream) { stream << "half", fail("stop"); }), ValueError);
    CHECK(mapped_text(path) == content);
    CHECK(std::distance(std::filesystem::directory_iterator(folder), {}) == 1);
  }
  for (const std::filesystem::path& wrong : {folder, folder / "missing" / "file"}) {
    CHECK_THROWS_AS(os::map_file(wrong), std::filesystem::filesystem_error);
    CHECK_THROWS_AS(os::replace_file(wrong, [](std::ostream&) {}), std::filesystem::filesystem_error);
  }
}

TEST_CASE("a container's quota limits the threads") {
  const std::filesystem::path root = empty_folder("cgroups");
  const auto write = [&](const std::string& name, const std::string& line) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << line << '\n';
  };
  const auto limit_under = [&](const std::string& membership) {
    return os::cgroup_cpu_limit(membership + "\n", root.string());
  };
  CHECK(limit_under("0::/a/b") == 0);
  write("a/cpu.max", "400000 100000");
  write("a/b/cpu.max", "max 100000");
  CHECK(limit_under("0::/a/b") == 4);
  write("cpu,cpuacct/x/cpu.cfs_quota_us", "150000");
  write("cpu,cpuacct/x/cpu.cfs_period_us", "100000");
  CHECK(limit_under("3:cpu,cpuacct:/x") == 2);
}

}  // namespace
}  // namespace gradloom::testing
