#include "gradloom/files/gguf.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include "gradloom/core/quantized.h"

namespace gradloom::gguf {
namespace {

static_assert(std::endian::native == std::endian::little);

using Type = GgufValue::Type;

constexpr std::string_view kMagic = "GGUF", kAlignmentKey = "general.alignment";
constexpr auto kArrayType = static_cast<uint32_t>(Type::Array);
constexpr int kMostNesting = 32;
// By Type.
constexpr size_t kValueBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

struct ElementType {
  uint32_t number;
  std::string_view name;
  int64_t bytes = 0;  // None for a quantized type.
};
constexpr ElementType kElementTypes[] = {
    {0, "f32", 4},  {1, "f16", 2}, {30, "bf16", 2}, {28, "f64", 8}, {24, "i8", 1},  {25, "i16", 2}, {26, "i32", 4},
    {27, "i64", 8}, {2, "q4_0"},   {3, "q4_1"},     {6, "q5_0"},    {7, "q5_1"},    {8, "q8_0"},    {10, "q2_k"},
    {11, "q3_k"},   {12, "q4_k"},  {13, "q5_k"},    {14, "q6_k"},   {20, "iq4_nl"}, {23, "iq4_xs"}};

const ElementType& element_type(std::string_view name) {
  const auto found = std::ranges::find(kElementTypes, name, &ElementType::name);
  if (found == std::end(kElementTypes)) fail("GGUF has no type called ", name);
  return *found;
}

template <class... Parts>
[[noreturn]] void corrupt(const Parts&... parts) {
  fail<FormatError>("truncated or corrupt GGUF file: ", parts...);
}

int64_t stored_bytes(const StoredTensor& tensor) {
  const ElementType& type = element_type(tensor.type);
  if (type.bytes) return element_count(tensor.shape) * type.bytes;
  const QuantizedFormat& format = quantized_formats()[quantized_format_named(type.name)];
  if (tensor.shape.empty() || tensor.shape.back() % format.block_length != 0)
    corrupt("the rows of the tensor ", excerpt(tensor.name), " are not whole ", type.name, " blocks");
  return format.bytes_of(element_count(tensor.shape));
}

bool is_real(Type type) { return type == Type::Float32 || type == Type::Float64; }

int64_t alignment_of(const Metadata& metadata) {
  const auto found = metadata.find(kAlignmentKey);
  if (found == metadata.end()) return 32;
  const auto& values = found->second.integers;
  if (values.size() != 1 || values[0] < 1 || values[0] > 1 << 20 || (values[0] & (values[0] - 1)))
    fail<FormatError>(kAlignmentKey, " must be a power of two, up to 2**20");
  return values[0];
}

class Cursor {
 public:
  explicit Cursor(Bytes bytes) : bytes_(bytes) {}

  size_t position() const { return position_; }

  template <class Number>
  Number number() {
    Number value;
    std::memcpy(&value, take(sizeof value), sizeof value);
    return value;
  }

  // Of items that take at least `least_bytes` each.
  size_t count(size_t least_bytes) {
    const auto items = number<uint64_t>();
    if (items > (bytes_.size() - position_) / least_bytes)
      corrupt("at byte ", position_ - sizeof items, " it announces ", items, " items, which it is too short for");
    return static_cast<size_t>(items);
  }

  std::string string() {
    const size_t length = count(1);
    return {reinterpret_cast<const char*>(take(length)), length};
  }

  GgufValue value(uint32_t type, int depth = 0) {
    const bool is_array = type == kArrayType;
    if (is_array) type = number<uint32_t>();
    if (depth > kMostNesting) corrupt("arrays are nested over ", kMostNesting, " deep");
    if (type >= std::size(kValueBytes)) corrupt("a value has the unknown type ", type);
    GgufValue result{static_cast<Type>(type), is_array};
    for (size_t left = is_array ? count(kValueBytes[type] ? kValueBytes[type] : 8) : 1; left > 0; --left) {
      if (result.type == Type::String)
        result.strings.push_back(string());
      else if (result.type == Type::Array)
        result.arrays.push_back(value(kArrayType, depth + 1));
      else if (is_real(result.type))
        result.reals.push_back(result.type == Type::Float32 ? number<float>() : number<double>());
      else
        result.integers.push_back(integer(result.type));
    }
    return result;
  }

  StoredTensor tensor() {
    StoredTensor tensor{.name = string()};
    if (!is_text(tensor.name)) corrupt("the name ", excerpt(tensor.name), " is not UTF-8");
    const auto rank = number<uint32_t>();
    if (rank > kMaxRank) corrupt("the tensor ", excerpt(tensor.name), " has ", rank, " axes");
    for (uint32_t axis = 0; axis < rank; ++axis) tensor.shape.insert(tensor.shape.begin(), number<int64_t>());
    try {
      check_shape("the tensor " + excerpt(tensor.name), tensor.shape);
    } catch (const ValueError& error) {
      corrupt(error.what());
    }
    const auto type = number<uint32_t>();
    const auto found = std::ranges::find(kElementTypes, type, &ElementType::number);
    if (found == std::end(kElementTypes))
      fail<FormatError>("the tensor ", excerpt(tensor.name), " has the type ", type, ", which this cannot read");
    tensor.type = found->name;
    return tensor;
  }

 private:
  const std::byte* take(size_t size) {
    if (size > bytes_.size() - position_) corrupt("it ends inside its header, after ", bytes_.size(), " bytes");
    return bytes_.data() + std::exchange(position_, position_ + size);
  }

  int64_t integer(Type type) {
    switch (type) {
      case Type::Int8: return number<int8_t>();
      case Type::Int16: return number<int16_t>();
      case Type::Int32: return number<int32_t>();
      case Type::UInt16: return number<uint16_t>();
      case Type::UInt32: return number<uint32_t>();
      case Type::UInt8:
      case Type::Bool: return number<uint8_t>();
      default: return number<int64_t>();
    }
  }

  Bytes bytes_;
  size_t position_ = 0;
};

// Finds each tensor's bytes, given its offset in `data`. Returns where the last ones end.
uint64_t place_tensors(std::vector<StoredTensor>& tensors, std::vector<std::pair<uint64_t, size_t>> offsets,
                       Bytes data) {
  std::ranges::sort(offsets);
  uint64_t end = 0;
  for (const auto& [offset, index] : offsets) {
    StoredTensor& tensor = tensors[index];
    const uint64_t size = stored_bytes(tensor);
    if (size == 0) continue;
    if (offset > data.size() || size > data.size() - offset) {
      corrupt("the tensor ", excerpt(tensor.name), " needs ", size, " bytes from offset ", offset,
              ", and the data has ", data.size());
    }
    if (offset < end) corrupt("the tensor ", excerpt(tensor.name), " overlaps another");
    tensor.data = data.subspan(static_cast<size_t>(offset), static_cast<size_t>(size));
    end = offset + size;
  }
  return end;
}

struct Header {
  template <class Number>
  void number(Number value, size_t size = sizeof(Number)) {
    bytes.append(reinterpret_cast<const char*>(&value), size);
  }

  void string(std::string_view text) {
    number<uint64_t>(text.size());
    bytes += text;
  }

  void entry(const std::string& key, const GgufValue& value) {
    if (key.empty()) fail("a metadata key is empty");
    string(key);
    if (value.is_array) number(kArrayType);
    items(key, value, value.type == Type::Array);
  }

  void items(const std::string& key, const GgufValue& value, bool needs_array) {
    const auto type = static_cast<uint32_t>(value.type);
    const size_t count = value.type == Type::String  ? value.strings.size()
                         : value.type == Type::Array ? value.arrays.size()
                         : is_real(value.type)       ? value.reals.size()
                                                     : value.integers.size();
    if (type >= std::size(kValueBytes) || (!value.is_array && (needs_array || count != 1)) ||
        count != value.strings.size() + value.arrays.size() + value.reals.size() + value.integers.size()) {
      fail("the metadata ", excerpt(key), " has items that do not match its type");
    }
    number(type);
    if (value.is_array) number<uint64_t>(count);
    for (const std::string& item : value.strings) string(item);
    for (const GgufValue& item : value.arrays) items(key, item, true);
    for (const double item : value.reals) value.type == Type::Float32 ? number(static_cast<float>(item)) : number(item);
    const bool is_signed = value.type == Type::Int8 || value.type == Type::Int16 || value.type == Type::Int32;
    const size_t bits = value.type == Type::Bool ? 1 : 8 * kValueBytes[type] - is_signed;
    for (const int64_t item : value.integers) {
      if (bits < 64 && (is_signed && item < 0 ? ~item : item) >> bits != 0)
        fail("the type of the metadata ", excerpt(key), " cannot hold ", item);
      number(item, kValueBytes[type]);
    }
  }

  std::string bytes{kMagic};
};

}  // namespace

File parse(Bytes bytes) {
  if (bytes.size() < kMagic.size() || std::memcmp(bytes.data(), kMagic.data(), kMagic.size()) != 0)
    fail<FormatError>("not a GGUF file: it does not start with the bytes GGUF");
  Cursor cursor(bytes);
  cursor.number<uint32_t>();
  if (const auto version = cursor.number<uint32_t>(); version != 2 && version != 3)
    fail<FormatError>("it has GGUF version ", version, ", and this reads 2 and 3 in little-endian order");
  // The least that a tensor's description and a key take.
  const size_t tensor_count = cursor.count(24), key_count = cursor.count(13);
  File file;
  for (size_t i = 0; i < key_count; ++i) {
    const std::string key = cursor.string();
    if (!file.metadata.emplace(key, cursor.value(cursor.number<uint32_t>())).second)
      corrupt("two keys are named ", excerpt(key));
  }
  const int64_t alignment = alignment_of(file.metadata);
  std::vector<std::pair<uint64_t, size_t>> offsets;
  std::set<std::string> names;
  for (size_t i = 0; i < tensor_count; ++i) {
    const std::string& name = file.tensors.emplace_back(cursor.tensor()).name;
    if (!names.insert(name).second) corrupt("two tensors are named ", excerpt(name));
    if (offsets.emplace_back(cursor.number<uint64_t>(), i).first % alignment != 0)
      corrupt("the offset of the tensor ", excerpt(name), " is not a multiple of ", alignment);
  }
  const int64_t start = round_up(cursor.position(), alignment), size = std::ssize(bytes);
  const int64_t end = place_tensors(file.tensors, std::move(offsets), bytes.subspan(std::min(start, size)));
  file.is_padded = start + round_up(end, alignment) <= size;
  return file;
}

void write(const File& file, const Sink& sink, const std::function<void(size_t)>& write_data) {
  const int64_t alignment = alignment_of(file.metadata);
  Header header;
  header.number<uint32_t>(3);
  header.number<uint64_t>(file.tensors.size());
  header.number<uint64_t>(file.metadata.size());
  for (const auto& [key, value] : file.metadata) header.entry(key, value);
  int64_t offset = 0;
  for (const StoredTensor& tensor : file.tensors) {
    if (tensor.name.empty() || tensor.name.size() > kMaxNameBytes || !is_text(tensor.name))
      fail("the name ", excerpt(tensor.name), " must be 1 to ", kMaxNameBytes, " bytes of UTF-8");
    if (tensor.shape.size() > kMaxAxes)
      fail("the tensor ", excerpt(tensor.name), " has ", tensor.shape.size(), " axes, over GGUF's limit of ", kMaxAxes);
    header.string(tensor.name);
    header.number<uint32_t>(tensor.shape.size());
    std::for_each(tensor.shape.rbegin(), tensor.shape.rend(), [&](int64_t size) { header.number(size); });
    header.number(element_type(tensor.type).number);
    header.number(offset);
    offset += round_up(stored_bytes(tensor), alignment);
  }
  const std::string zeros(alignment, '\0');
  const auto pad = [&](int64_t written) { sink(zeros.data(), round_up(written, alignment) - written); };
  sink(header.bytes.data(), header.bytes.size());
  pad(std::ssize(header.bytes));
  for (size_t i = 0; i < file.tensors.size(); ++i) {
    write_data(i);
    pad(stored_bytes(file.tensors[i]));
  }
}

std::string_view type_of(DType dtype) {
  constexpr std::string_view kByDType[] = {"i8", "i8", "i32", "i64", "f16", "bf16", "f32"};
  return kByDType[static_cast<size_t>(dtype)];
}

std::string excerpt(std::string_view text) {
  constexpr size_t kMostBytes = 160;
  std::string result = "\"";
  for (const char letter : text.substr(0, kMostBytes)) result += letter >= ' ' && letter <= '~' ? letter : '?';
  return result + (text.size() > kMostBytes ? "...\"" : "\"");
}

bool is_text(std::string_view bytes) {
  constexpr uint32_t kLeastByLength[] = {1, 0, 0x80, 0x800, 0x10000};
  for (size_t i = 0; i < bytes.size();) {
    const auto first = static_cast<uint8_t>(bytes[i++]);
    const int length = std::countl_one(first);
    if (length == 1 || length > 4) return false;
    uint32_t code = first & 0x7f >> length;
    for (int more = 1; more < length; ++more) {
      if (i == bytes.size() || (bytes[i] & 0xc0) != 0x80) return false;
      code = code << 6 | (bytes[i++] & 0x3f);
    }
    if (code < kLeastByLength[length] || code > 0x10ffff || code >> 11 == 0xd800 >> 11) return false;
  }
  return true;
}

}  // namespace gradloom::gguf
