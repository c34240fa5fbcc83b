// Arithmetic on subnormal numbers is many times slower on x86, and whatever decays ends up among them.
#pragma once

namespace gradloom::cpu {

// While it lives, this thread's subnormal results do or do not become zero. Other processors are left as they are.
class FlushScope {
 public:
  explicit FlushScope(bool flushes) : flushed_before_(is_flushing()), flushes_(flushes) {
    if (flushes_ != flushed_before_) toggle();
  }
  ~FlushScope() {
    if (flushes_ != flushed_before_) toggle();
  }
  FlushScope(const FlushScope&) = delete;

#if defined(__x86_64__)
  static bool is_flushing() { return __builtin_ia32_stmxcsr() & kFlushToZero; }

 private:
  static constexpr unsigned kFlushToZero = 1 << 15;
  static void toggle() { __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() ^ kFlushToZero); }
#else
  static bool is_flushing() { return false; }

 private:
  static void toggle() {}
#endif

  bool flushed_before_, flushes_;
};

}  // namespace gradloom::cpu
