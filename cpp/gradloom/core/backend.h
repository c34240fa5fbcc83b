// What a backend provides: memory, and a way to run a Plan.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace gradloom {

struct Plan;
struct Target;

// A block of a backend's memory. Offsets and sizes are in bytes, and the caller keeps them in range.
class Buffer {
 public:
  virtual ~Buffer() = default;
  // In the backend's address space, which need not be the host's.
  virtual std::byte* data() const = 0;
  virtual void write(int64_t offset, const void* source, int64_t bytes) = 0;
  virtual void read(int64_t offset, void* destination, int64_t bytes) const = 0;
  virtual void clear() = 0;
  // Gives up the contents, and the memory behind them if the address can stay. Says whether it did.
  virtual bool discard() { return false; }
};

// A Plan made ready to run. It must not outlive the Plan.
class Executable {
 public:
  virtual ~Executable() = default;
  // The plan's addresses have changed.
  virtual void rebind() = 0;
  // Runs those steps of the setup, which rise.
  virtual void run_setup(std::span<const int> steps) = 0;
  virtual void run() = 0;
  // Runs once and returns the seconds that each step took, a region's steps in place of the region.
  virtual std::vector<double> profile() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string name() const = 0;
  // How plans for this backend are to be made.
  virtual const Target& target() const = 0;
  // Zero-filled and aligned to at least 64 bytes.
  virtual std::shared_ptr<Buffer> allocate(int64_t bytes) = 0;
  virtual std::unique_ptr<Executable> prepare(const Plan& plan) = 0;
};

}  // namespace gradloom
