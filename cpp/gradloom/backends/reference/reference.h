// The oracle: plain loops in double precision, on a plan with no fusion.
#pragma once

#include "gradloom/core/backend.h"

namespace gradloom {

std::shared_ptr<Backend> make_reference_backend();

}  // namespace gradloom
