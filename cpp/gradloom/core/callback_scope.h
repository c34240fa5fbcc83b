// Keeps a user's function, called in the middle of a run, from pulling the memory out from under that run.
#pragma once

#include "gradloom/core/errors.h"

namespace gradloom {

class Context;

// While one lives, its thread can neither lock nor close the context.
class CallbackScope {
 public:
  explicit CallbackScope(const Context* context) : context_(context), outer_(innermost_) { innermost_ = this; }
  ~CallbackScope() { innermost_ = outer_; }
  CallbackScope(const CallbackScope&) = delete;
  CallbackScope& operator=(const CallbackScope&) = delete;

  static void check_outside(const Context* context) {
    for (const CallbackScope* scope = innermost_; scope; scope = scope->outer_) {
      if (scope->context_ == context)
        fail("an op's function cannot use the context that is running it; pass it the tensors as arguments");
    }
  }

 private:
  static inline thread_local const CallbackScope* innermost_ = nullptr;
  const Context* context_;
  const CallbackScope* outer_;
};

}  // namespace gradloom
