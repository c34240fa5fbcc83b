// The memory behind a leaf tensor. Callers see row-major order, however the elements lie.
#pragma once

#include "gradloom/core/context.h"
#include "gradloom/core/dtype.h"
#include "gradloom/core/shape.h"

namespace gradloom {

// Its holder also keeps its context alive.
class Storage final : public Resource {
 public:
  static std::shared_ptr<Storage> create(Context& context, DType dtype, const Shape& shape);
  // Over memory that belongs to someone else, who may write it at any time or, if `is_constant`, never. Constant
  // memory, such as a mapped file, is not written from here either. `layout` must be dense.
  static std::shared_ptr<Storage> adopt(Context& context, DType dtype, Layout layout, std::shared_ptr<Buffer> buffer,
                                        bool is_constant = false);
  Storage(Context& context, DType dtype, Layout layout, std::shared_ptr<Buffer> buffer);
  ~Storage();

  DType dtype() const { return dtype_; }
  int64_t count() const { return count_; }
  const Layout& layout() const { return layout_; }
  const std::shared_ptr<Buffer>& buffer() const { return buffer_; }

  void write(const void* source) { write(source, 0, count_); }
  void read(void* destination) const { read(destination, 0, count_); }
  // `count` elements from element `start` on.
  void write(const void* source, int64_t start, int64_t count);
  void read(void* destination, int64_t start, int64_t count) const;
  void clear();
  // Frees the memory until the next write, if the backend can. The tensor then has no value.
  void discard();

  // Moves the elements into this axis order, unless a plan or another library holds their address.
  void prefer_order(const Ints& order);
  // Hands the memory to another library, after which a change can no longer be seen from here.
  std::shared_ptr<Buffer> share();

  // Rises with every change.
  uint64_t version() const { return version_; }
  bool has_value() const { return has_value_; }
  // Comes before every write. Throws if the memory is constant.
  void mark_changed();
  // Has the next change clear the context's memos.
  void watch() { is_watched_ = true; }
  bool is_shared() const { return shared_; }

  void release() override { buffer_.reset(); }

  // Gradients and optimizer state take the axis order of their parameter.
  std::weak_ptr<Storage> ordered_like;

 private:
  void check_range(int64_t start, int64_t count) const;

  Context& context_;
  DType dtype_;
  Layout layout_;
  int64_t count_;
  bool row_major_;
  std::shared_ptr<Buffer> buffer_;
  uint64_t version_ = 0;
  bool shared_ = false, is_constant_ = false, has_value_ = false, is_watched_ = false;
};

}  // namespace gradloom
