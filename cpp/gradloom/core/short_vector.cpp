#include "gradloom/core/short_vector.h"

#include <stdexcept>
#include <utility>

namespace gradloom {

template <class Number, uint32_t kInPlace>
ShortVector<Number, kInPlace>::ShortVector(const ShortVector& other) {
  if (other.size_ <= kInPlace) {
    for (uint32_t i = 0; i < kInPlace; ++i) in_place_[i] = other.data_[i];
  } else {
    reserve(other.size_);
    std::ranges::copy(other, data_);
  }
  size_ = other.size_;
}

template <class Number, uint32_t kInPlace>
void ShortVector<Number, kInPlace>::reserve(size_t count) {
  if (count <= capacity_) return;
  if (count > UINT32_MAX) throw std::length_error("a list of numbers is too long");
  auto* const larger = new Number[count]();
  std::copy_n(data_, size_, larger);
  release();
  data_ = larger;
  capacity_ = static_cast<uint32_t>(count);
}

template <class Number, uint32_t kInPlace>
void ShortVector<Number, kInPlace>::resize(size_t count, Number value) {
  reserve(count);
  for (size_t i = size_; i < count; ++i) data_[i] = value;
  size_ = static_cast<uint32_t>(count);
}

template <class Number, uint32_t kInPlace>
void ShortVector<Number, kInPlace>::insert(const Number* place, const ShortVector& values) {
  const size_t start = place - data_, old_size = size_, count = values.size();
  for (size_t i = 0; i < count; ++i) push_back(values[i]);
  std::rotate(data_ + start, data_ + old_size, end());
}

template <class Number, uint32_t kInPlace>
void ShortVector<Number, kInPlace>::take(ShortVector& other) {
  for (uint32_t i = 0; i < kInPlace; ++i) in_place_[i] = other.in_place_[i];
  data_ = other.capacity_ > kInPlace ? std::exchange(other.data_, other.in_place_) : in_place_;
  size_ = std::exchange(other.size_, 0);
  capacity_ = std::exchange(other.capacity_, kInPlace);
}

template class ShortVector<int64_t, 4>;
template class ShortVector<int, 4>;

}  // namespace gradloom
