// GGUF, the file format of ggml: typed metadata, and named tensors as they are stored.
#pragma once

#include <functional>
#include <map>
#include <span>

#include "gradloom/core/dtype.h"
#include "gradloom/core/errors.h"
#include "gradloom/core/shape.h"

namespace gradloom {

// A file is damaged, is not of the kind that was asked for, or needs a newer gradloom.
struct FormatError : ValueError {
  using ValueError::ValueError;
};

// A number, a string, or an array of these or of arrays. It keeps its type, as other programs insist on theirs.
struct GgufValue {
  // With GGUF's own numbers.
  enum class Type : uint32_t {
    UInt8,
    Int8,
    UInt16,
    Int16,
    UInt32,
    Int32,
    Float32,
    Bool,
    String,
    Array,
    UInt64,
    Int64,
    Float64
  };

  Type type = Type::String;
  bool is_array = false;
  // The type decides which of these holds the items. A UInt64 keeps its bits.
  std::vector<int64_t> integers{};
  std::vector<double> reals{};
  std::vector<std::string> strings{};
  std::vector<GgufValue> arrays{};

  static GgufValue of(std::string text) { return {.strings = {std::move(text)}}; }
  static GgufValue of_integer(int64_t value, Type type = Type::UInt32) { return {.type = type, .integers = {value}}; }
  static GgufValue of_real(double value, Type type = Type::Float32) { return {.type = type, .reals = {value}}; }
  bool operator==(const GgufValue&) const = default;
};
using Metadata = std::map<std::string, GgufValue, std::less<>>;

namespace gguf {

inline constexpr size_t kMaxNameBytes = 63, kMaxAxes = 4;
inline constexpr std::string_view kArchitectureKey = "general.architecture";

using Bytes = std::span<const std::byte>;
using Sink = std::function<void(const void* data, size_t bytes)>;

// Types go by ggml's names, in lower case: "f32", "i64", "q4_0".
struct StoredTensor {
  std::string name;
  std::string_view type;
  Shape shape;
  Bytes data{};  // Of a file that was read. No two tensors overlap.
};

struct File {
  Metadata metadata;
  std::vector<StoredTensor> tensors;
  bool is_padded = false;  // It does not end before the padding of its last tensor.
};

// Checks every size against the file before it is used. Throws FormatError.
File parse(Bytes bytes);
// Calls `write_data` with each tensor's position in turn.
void write(const File& file, const Sink& sink, const std::function<void(size_t)>& write_data);

// The type with the same bytes. That of bool and uint8 is "i8".
std::string_view type_of(DType dtype);
// A file's text in quotes, cut short and with only ASCII, to go in a message.
std::string excerpt(std::string_view text);
// UTF-8 without a zero byte, as names must be.
bool is_text(std::string_view bytes);

}  // namespace gguf
}  // namespace gradloom
