// DLPack capsules, in both directions. Python decides what may be shared.
#include "gradloom/bindings/bindings.h"

namespace gradloom::bindings {
namespace {

// The structures of DLPack 1.0.
struct DLDevice {
  int32_t type, index;
};
struct DLDataType {
  uint8_t code, bits;
  uint16_t lanes;
  bool operator==(const DLDataType&) const = default;
};
struct DLTensor {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};
struct DLManagedTensor {
  static constexpr const char *kName = "dltensor", *kUsedName = "used_dltensor";
  DLTensor tensor;
  void* manager;
  void (*deleter)(DLManagedTensor*);
};
struct DLManagedTensorVersioned {
  static constexpr const char *kName = "dltensor_versioned", *kUsedName = "used_dltensor_versioned";
  uint32_t major = 1, minor = 0;
  void* manager;
  void (*deleter)(DLManagedTensorVersioned*);
  uint64_t flags;
  DLTensor tensor;
};
constexpr uint64_t kReadOnlyFlag = 1, kCopiedFlag = 2;

constexpr std::pair<std::string_view, DLDataType> kDLPackTypes[] = {
    {"int8", {0, 8, 1}},      {"int16", {0, 16, 1}},     {"int32", {0, 32, 1}},       {"int64", {0, 64, 1}},
    {"uint8", {1, 8, 1}},     {"uint16", {1, 16, 1}},    {"uint32", {1, 32, 1}},      {"uint64", {1, 64, 1}},
    {"float16", {2, 16, 1}},  {"float32", {2, 32, 1}},   {"float64", {2, 64, 1}},     {"bool", {6, 8, 1}},
    {"bfloat16", {4, 16, 1}}, {"complex64", {5, 64, 1}}, {"complex128", {5, 128, 1}},
};

// A strided array in memory that `owner` keeps alive, on the host or on a device.
struct ArrayView {
  py::object owner;
  uintptr_t address;
  py::dtype dtype;
  std::vector<int64_t> shape, byte_strides;
  bool writeable;
};

template <class Managed>
struct Export {
  Managed managed{};
  std::vector<int64_t> shape, strides;
  std::shared_ptr<py::object> owner;
};

template <class Managed>
py::capsule capsule_over(const ArrayView& view, DLDevice device, [[maybe_unused]] bool is_copy) {
  const auto name = view.dtype.attr("name").cast<std::string>();
  const auto type = std::ranges::find(kDLPackTypes, name, &std::pair<std::string_view, DLDataType>::first);
  if (type == std::end(kDLPackTypes)) throw py::buffer_error("DLPack has no dtype " + name);
  auto held = std::make_unique<Export<Managed>>();
  held->shape = view.shape;
  for (const int64_t stride : view.byte_strides) held->strides.push_back(stride / view.dtype.itemsize());
  held->owner = hold(view.owner);
  Managed& managed = held->managed;
  managed.tensor = {reinterpret_cast<void*>(view.address),
                    device,
                    static_cast<int32_t>(view.shape.size()),
                    type->second,
                    held->shape.data(),
                    held->strides.data(),
                    0};
  managed.manager = held.get();
  managed.deleter = [](Managed* self) {
    // A consumer may outlive the interpreter.
    if (Py_IsInitialized()) delete static_cast<Export<Managed>*>(self->manager);
  };
  if constexpr (requires { managed.flags; }) {
    managed.flags = (view.writeable ? 0 : kReadOnlyFlag) | (is_copy ? kCopiedFlag : 0);
  }
  // A consumer renames the capsule, and then calls the deleter itself.
  py::capsule capsule(&managed, Managed::kName, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, Managed::kName)) return;
    const py::error_scope pending;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName));
    unused->deleter(unused);
  });
  std::ignore = held.release();
  return capsule;
}

template <class Managed>
ArrayView view_in(py::capsule capsule) {
  auto* managed = capsule.get_pointer<Managed>();
  bool writeable = false;  // Before version 1.0 a producer could not say, so its memory counts as read-only.
  if constexpr (requires { managed->flags; }) {
    if (managed->major != 1) throw py::buffer_error(text("from_dlpack: DLPack ", managed->major, " is unknown"));
    writeable = !(managed->flags & kReadOnlyFlag);
  }
  const DLTensor& tensor = managed->tensor;
  const auto type = std::ranges::find(kDLPackTypes, tensor.dtype, &std::pair<std::string_view, DLDataType>::second);
  if (type == std::end(kDLPackTypes)) {
    fail<TypeError>("from_dlpack: tensors cannot hold DLPack's type ", +tensor.dtype.code, " of ", +tensor.dtype.bits,
                    " bits; convert the array to float32");
  }
  const py::dtype dtype =
      type->first == "bfloat16" ? numpy_dtype(DType::BFloat16) : py::dtype(std::string(type->first));
  const std::vector<int64_t> shape(tensor.shape, tensor.shape + tensor.ndim);
  std::vector<int64_t> strides(shape.size());
  for (int64_t axis = tensor.ndim, inner = 1; axis-- > 0; inner *= shape[axis]) {
    strides[axis] = (tensor.strides ? tensor.strides[axis] : inner) * dtype.itemsize();
  }
  const py::capsule owner(managed, [](void* pointer) {
    auto* done = static_cast<Managed*>(pointer);
    if (done->deleter) done->deleter(done);
  });
  capsule.set_name(Managed::kUsedName);
  return {owner, reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset, dtype, shape, strides, writeable};
}

ArrayView view_in_capsule(const py::object& capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), DLManagedTensorVersioned::kName))
    return view_in<DLManagedTensorVersioned>(capsule);
  if (PyCapsule_IsValid(capsule.ptr(), DLManagedTensor::kName)) return view_in<DLManagedTensor>(capsule);
  throw py::buffer_error("from_dlpack: __dlpack__ did not return an unused DLPack capsule");
}

ArrayView view_of_array(const py::array& array) {
  return {array,
          reinterpret_cast<uintptr_t>(array.data()),
          array.dtype(),
          {array.shape(), array.shape() + array.ndim()},
          {array.strides(), array.strides() + array.ndim()},
          array.writeable()};
}

// Whether the elements are aligned and fill one block, in any axis order.
bool fills_one_block(const ArrayView& view) {
  const int64_t size = view.dtype.itemsize();
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] == 0) return true;
    if (view.shape[axis] > 1) axes.emplace_back(view.byte_strides[axis], view.shape[axis]);
  }
  std::ranges::sort(axes);
  int64_t expected = size;
  for (const auto& [stride, length] : axes) {
    if (stride != expected) return false;
    expected *= length;
  }
  return size > 0 && view.address % size == 0;
}

// On a device, the bytes from the lowest element to the highest come to the host through `download(from, to, size)`.
py::array to_numpy(const ArrayView& view, const std::optional<py::function>& download) {
  if (!download)
    return py::array(view.dtype, view.shape, view.byte_strides, reinterpret_cast<void*>(view.address), view.owner);
  const auto [low, past_last_start] = Layout{view.shape, view.byte_strides}.bounds();
  if (low == past_last_start) return py::array(view.dtype, view.shape);
  const int64_t high = past_last_start - 1 + view.dtype.itemsize();
  py::array_t<uint8_t> bytes(high - low);
  call_python(*download, py::make_tuple(view.address + low, reinterpret_cast<uintptr_t>(bytes.data()), high - low));
  return py::array(view.dtype, view.shape, view.byte_strides, bytes.data() - low, bytes);
}

}  // namespace

void bind_dlpack(py::module_& module) {
  py::class_<ArrayView>(module, "ArrayView")
      .def(py::init<py::object, uintptr_t, py::dtype, std::vector<int64_t>, std::vector<int64_t>, bool>())
      .def_static("of_array", view_of_array)
      .def_static("of_capsule", view_in_capsule)
      .def_readonly("owner", &ArrayView::owner)
      .def_readonly("address", &ArrayView::address)
      .def_readonly("dtype", &ArrayView::dtype)
      .def_readonly("shape", &ArrayView::shape)
      .def_readonly("byte_strides", &ArrayView::byte_strides)
      .def_readwrite("writeable", &ArrayView::writeable)
      .def("is_dense", fills_one_block)
      .def("to_array", to_numpy)
      .def("capsule", [](const ArrayView& self, std::pair<int32_t, int32_t> device, bool versioned, bool is_copy) {
        const auto make = versioned ? capsule_over<DLManagedTensorVersioned> : capsule_over<DLManagedTensor>;
        return py::object(make(self, {device.first, device.second}, is_copy));
      });
}

}  // namespace gradloom::bindings
