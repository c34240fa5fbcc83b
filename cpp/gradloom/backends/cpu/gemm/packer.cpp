#include "gradloom/backends/cpu/gemm/packer.h"

#include <atomic>

namespace gradloom::cpu {

Packer::Packer(const ProductForm& form, const Panels& panels, const Setting& setting)
    : starts_(packed_part_starts(form, panels)), tasks_(task_count(setting, 0.5 * static_cast<double>(floats()))) {}

bool Packer::run(const Frame& frame, const ProductForm& form, const Panels& panels, float* packed, bool checks) const {
  constexpr int64_t kDepthAtOnce = 1024;
  const int64_t items = form.b_items.count(), matrices = std::ssize(form.parts) * items;
  if (matrices == 0) return checks;
  std::atomic<bool> is_finite = checks;
  const int64_t shares = ceil_div(tasks_, matrices);
  // Each share reads one stretch of memory.
  const bool shares_depth = form.b_column_stride == 1 && form.depth() >= 8 * shares;
  frame.for_each_range(matrices * shares, tasks_, [&](int64_t first, int64_t end, std::byte*) {
    int64_t room[kDepthAtOnce];
    for (int64_t piece = first; piece < end; ++piece) {
      const int64_t share = piece % shares, item = piece / shares % items, part = piece / shares / items;
      const Offsets& depth = form.parts[part].b_depth;
      const Range steps = shares_depth ? share_of(depth.count(), 8, shares, share) : Range{0, depth.count()},
                  n = shares_depth ? Range{0, form.columns} : share_of(form.columns, panels.width, shares, share);
      const int64_t panel_stride = panels.width * depth.count();
      float* const out = packed + starts_[part] + item * panels.count * panel_stride + n.first * depth.count();
      const float* const b = frame.operand(1) + form.b_items.at(item) + n.first * form.b_column_stride;
      for_each_block(steps, kDepthAtOnce, [&](Range k) {
        panels.kernels.pack_panels(out + k.first * panels.width, panel_stride, panels.width, b,
                                   depth.range(k.first, k.size(), room), form.b_column_stride, k.size(), n.size());
        for (int64_t panel = 0; checks && panel * panels.width < n.size(); ++panel) {
          if (!panels.kernels.all_finite(out + panel * panel_stride + k.first * panels.width, k.size() * panels.width))
            is_finite = false;
        }
      });
    }
  });
  return is_finite;
}

}  // namespace gradloom::cpu
