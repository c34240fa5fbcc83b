// A vector of numbers that holds its first few in place. A graph has several shapes for each node, and with
// std::vector most of the time of planning goes to allocating them and to finding them again in memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <type_traits>
#include <vector>

namespace gradloom {

template <class Number, uint32_t kInPlace>
class ShortVector {
  static_assert(std::is_arithmetic_v<Number>);

 public:
  using value_type = Number;
  using iterator = Number*;
  using const_iterator = const Number*;

  ShortVector() = default;
  explicit ShortVector(size_t count, Number value = 0) { resize(count, value); }
  template <std::forward_iterator Iterator>
  ShortVector(Iterator first, Iterator last) {
    reserve(std::distance(first, last));
    size_ = static_cast<uint32_t>(std::copy(first, last, data_) - data_);
  }
  ShortVector(std::initializer_list<Number> values) : ShortVector(values.begin(), values.end()) {}
  ShortVector(const std::vector<Number>& values) : ShortVector(values.begin(), values.end()) {}
  ShortVector(const ShortVector& other);
  ShortVector(ShortVector&& other) noexcept { take(other); }
  ShortVector& operator=(ShortVector other) noexcept {
    release();
    take(other);
    return *this;
  }
  ~ShortVector() { release(); }

  operator std::vector<Number>() const { return {begin(), end()}; }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Number* data() { return data_; }
  const Number* data() const { return data_; }
  Number* begin() { return data_; }
  const Number* begin() const { return data_; }
  Number* end() { return data_ + size_; }
  const Number* end() const { return data_ + size_; }
  auto rbegin() const { return std::reverse_iterator(end()); }
  auto rend() const { return std::reverse_iterator(begin()); }
  Number& operator[](size_t index) { return data_[index]; }
  const Number& operator[](size_t index) const { return data_[index]; }
  Number& back() { return data_[size_ - 1]; }
  const Number& back() const { return data_[size_ - 1]; }

  void reserve(size_t count);
  void resize(size_t count, Number value = 0);
  void clear() { size_ = 0; }
  void push_back(Number value) {
    if (size_ == capacity_) reserve(size_t{size_} * 2);
    data_[size_++] = value;
  }
  void pop_back() { --size_; }
  void insert(const Number* place, const ShortVector& values);
  void insert(const Number* place, Number value) { insert(place, ShortVector(1, value)); }
  void insert(const Number* place, size_t count, Number value) { insert(place, ShortVector(count, value)); }
  template <std::forward_iterator Iterator>
  void insert(const Number* place, Iterator first, Iterator last) {
    insert(place, ShortVector(first, last));
  }
  void erase(Number* first, Number* last) { size_ = static_cast<uint32_t>(std::copy(last, end(), first) - data_); }
  void erase(Number* place) { erase(place, place + 1); }

  friend bool operator==(const ShortVector& a, const ShortVector& b) { return std::ranges::equal(a, b); }
  friend auto operator<=>(const ShortVector& a, const ShortVector& b) {
    return std::lexicographical_compare_three_way(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  void release() {
    if (capacity_ > kInPlace) delete[] data_;
  }
  void take(ShortVector& other);

  Number* data_ = in_place_;
  uint32_t size_ = 0, capacity_ = kInPlace;
  Number in_place_[kInPlace]{};
};

// Only these are compiled.
using Ints = ShortVector<int64_t, 4>;
using Indices = ShortVector<int, 4>;

}  // namespace gradloom
