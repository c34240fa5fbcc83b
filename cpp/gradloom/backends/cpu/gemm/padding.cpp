#include "gradloom/backends/cpu/gemm/padding.h"

namespace gradloom::cpu {
namespace {

constexpr int64_t kHeaderBytes = 64;  // A window starts with the range of its lines.
constexpr double kCyclesPerByte = 0.1;

Range& lines_held(std::byte* scratch) { return *reinterpret_cast<Range*>(scratch); }

}  // namespace

Padder::Padder(const PaddedImages& images, int64_t window_lines, const Setting& setting)
    : images_(images),
      window_lines_(window_lines),
      tasks_(task_count(setting, kCyclesPerByte * static_cast<double>(images.bytes()))),
      copy_(setting.kernels.load[static_cast<int>(DType::Float32)]) {}

int64_t Padder::scratch_bytes() const {
  return window_lines_ ? kHeaderBytes + byte_size(DType::Float32, window_lines_ * images_.row_size()) : 0;
}

void Padder::begin(const Frame& frame) const {
  if (window_lines_) return frame.for_each_scratch([](std::byte* scratch) { lines_held(scratch) = {0, 0}; });
  frame.for_each_range(images_.lines(), tasks_, [&](int64_t first, int64_t end, std::byte*) {
    fill(frame, {first, end}, reinterpret_cast<float*>(frame.workspace) + first * images_.row_size());
  });
}

std::byte* Padder::start(const Frame& frame, std::byte* scratch) const {
  return window_lines_ ? scratch + kHeaderBytes : frame.workspace;
}

int64_t Padder::cover(const Frame& frame, std::byte* scratch, Range offsets) const {
  const int64_t row = images_.row_size();
  const Range needed{offsets.first / row, ceil_div(offsets.end, row)};
  if (needed.size() > window_lines_) fail<std::logic_error>("a block needs more lines than its window holds");
  Range& held = lines_held(scratch);
  if (needed.first < held.first || needed.first >= held.end || needed.end > held.first + window_lines_)
    held = {needed.first, needed.first};
  if (needed.end > held.end) {
    fill(frame, {held.end, needed.end}, reinterpret_cast<float*>(start(frame, scratch)) + held.size() * row);
    held.end = needed.end;
  }
  return held.first * row;
}

void Padder::fill(const Frame& frame, Range lines, float* out) const {
  const int64_t row = images_.row_size(), length = images_.width * images_.channels,
                left = images_.left * images_.channels;
  float zero = 0, *unwritten = out;
  const auto clear = [&](float* start, int64_t rows, int64_t count) {
    copy_({&zero, 0, 0}, {start, row, 1}, rows, count);
  };
  for (int64_t image = lines.first / images_.padded_height; image * images_.padded_height < lines.end; ++image) {
    const int64_t top = image * images_.padded_height + images_.top;
    const Range inside = lines.within({top, top + images_.height});
    if (inside.size() == 0) continue;
    float* const start = out + (inside.first - lines.first) * row + left;
    clear(unwritten, 1, start - unwritten);
    copy_({frame.operand(0) + (image * images_.height + inside.first - top) * length, length, 1}, {start, row, 1},
          inside.size(), length);
    clear(start + length, inside.size() - 1, row - length);
    unwritten = start + (inside.size() - 1) * row + length;
  }
  clear(unwritten, 1, out + lines.size() * row - unwritten);
}

}  // namespace gradloom::cpu
