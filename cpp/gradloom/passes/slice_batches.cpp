#include "gradloom/passes/passes.h"

namespace gradloom {

void slice_batches(Schedule&, const Target&) {}

}  // namespace gradloom
