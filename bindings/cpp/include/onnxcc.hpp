// Runs models that onnxcc compiled, from C++17. This header needs no other file.
//
//   onnxcc::Model model("model.so");
//   auto outputs = model.run({{"x", onnxcc::Tensor(std::vector<float>{1, 2, 3}, {1, 3})}});
//   const float *y = outputs.at("y").tensor().data<float>();
#ifndef ONNXCC_HPP
#define ONNXCC_HPP

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#ifdef _WIN32
#pragma push_macro("NOMINMAX") // or std::min and std::max would break in the including file
#undef NOMINMAX
#define NOMINMAX
#include <windows.h>
#pragma pop_macro("NOMINMAX")
#else
#include <dlfcn.h>
#endif

namespace onnxcc {

enum class Status : std::int32_t {
  load_failed = -1, // the others are the statuses of the C API
  invalid_argument = 1, invalid_input, run_failed, out_of_memory, unsupported_cpu,
  device_unavailable, device_failed, cancelled
};

class Error : public std::runtime_error {
public:
  Error(Status status, const std::string &message) : runtime_error(message), status_(status) {}
  Status status() const noexcept { return status_; }

private:
  Status status_;
};

// Numbered as in ONNX. An element of fewer than 8 bits takes the low bits of a byte.
enum class ElementType : std::int32_t {
  float32 = 1, uint8, int8, uint16, int16, int32, int64, string,
  boolean = 9, float16, float64, uint32, uint64,
  bfloat16 = 16, float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, uint4, int4,
  float4_e2m1fn, float8_e8m0fnu, uint2, int2, float6_e2m3fn, float6_e3m2fn
};

// An element of a tensor of strings: any bytes, usually UTF-8. An output's are followed by a NUL.
struct String {
  const char *data;
  std::size_t length;
  operator std::string_view() const noexcept { return {data, length}; }
};

using Shape = std::vector<std::int64_t>;

// An input or an output. For a sequence, `type` and `shape` describe the items.
struct Port {
  std::string name;
  ElementType type;
  std::optional<Shape> shape;          // -1 for an open size; none if the rank may vary
  std::vector<std::string> axis_names; // "" for an axis without one
  bool is_sequence;
  bool is_optional; // it may be left out of the inputs, or be absent from the outputs
  bool has_default;
};

namespace detail {

// The structs and functions of onnxcc.h.
constexpr std::int32_t api_version = 1, none = 0, tensor = 1, sequence = 2;
constexpr std::size_t max_rank = 16;

struct CPort {
  const char *name;
  std::int64_t kind, type, rank;
  const std::int64_t *shape;
  const char *const *axis_names;
  std::int64_t optional, has_default;
};

struct CValue {
  std::uint32_t struct_size = sizeof(CValue);
  std::int32_t kind = none, device = 0, type = 0;
  std::int64_t rank = 0, shape[max_rank] = {};
  const void *data = nullptr, *release[2] = {};
  const CValue *items = nullptr;
  std::size_t item_count = 0;
};

struct COptions {
  std::uint32_t struct_size = sizeof(COptions);
  std::int32_t threads = 0;
  void *allocator[3] = {};
  std::int64_t device_id = 0;
  void *stream = nullptr, *pool = nullptr;
};

struct AnyFunction {
  template <class F> AnyFunction(F *f) : address(reinterpret_cast<void (*)()>(f)) {}
  template <class F> operator F *() const { return reinterpret_cast<F *>(address); }
  void (*address)();
};

struct Functions {
  std::int32_t (*api_version)();
  std::size_t (*input_count)(), (*output_count)();
  const CPort *(*input)(std::size_t), *(*output)(std::size_t);
  void *(*pool_create)(std::int32_t);
  void (*pool_free)(void *);
  std::int32_t (*context_create)(const COptions *, void **);
  void (*context_free)(void *);
  std::int32_t (*run)(void *, const CValue *, std::size_t, CValue *, std::size_t);
  void (*value_free)(CValue *);
  const char *(*last_error)(const void *);
};

#define ONNXCC_DETAIL_FUNCTIONS(find, where)                                                 \
  ::onnxcc::detail::Functions {                                                              \
    find(where, api_version), find(where, input_count), find(where, output_count),           \
        find(where, input), find(where, output), find(where, pool_create),                   \
        find(where, pool_free), find(where, context_create), find(where, context_free),      \
        find(where, run), find(where, value_free), find(where, last_error)                   \
  }
#define ONNXCC_DETAIL_LINKED(prefix, name) ::onnxcc::detail::AnyFunction(&prefix##_##name)
#define ONNXCC_DETAIL_LOADED(look_up, name) look_up("onnxcc_" #name)

// The argument of Model for a library that is linked in. Include that library's header first.
// `prefix` is what `--prefix` was given, or else onnxcc.
#define ONNXCC_LINKED(prefix) \
  (::onnxcc::detail::Library{ONNXCC_DETAIL_FUNCTIONS(ONNXCC_DETAIL_LINKED, prefix), nullptr})

struct Library {
  Functions api;
  std::shared_ptr<void> handle;
};

#if defined(__aarch64__) || defined(_M_ARM64)
constexpr char this_architecture[] = "aarch64";
#elif defined(__x86_64__) || defined(_M_X64)
constexpr char this_architecture[] = "x86_64";
#else
constexpr char this_architecture[] = "another architecture";
#endif
#ifdef _WIN32
constexpr char this_system[] = "windows";
#elif defined(__ANDROID__)
constexpr char this_system[] = "android";
#elif defined(__APPLE__)
constexpr char this_system[] = "macos";
#else
constexpr char this_system[] = "linux";
#endif

// A little-endian number. Bytes past the file's end count as 0.
inline std::uint64_t field(std::ifstream &file, std::uint64_t at, int bytes) {
  std::uint64_t value = 0;
  file.clear();
  file.seekg(static_cast<std::streamoff>(at)).read(reinterpret_cast<char *>(&value), bytes);
  return value;
}

// The size of an ELF file, according to its headers. Linux's loader would map a shorter one, and
// crash on touching its end. The loaders of macOS and Windows check for themselves.
inline std::uint64_t elf_size(std::ifstream &file) {
  std::uint64_t end = field(file, 40, 8) + field(file, 58, 2) * field(file, 60, 2);
  std::uint64_t at = field(file, 32, 8), entry_size = field(file, 54, 2);
  for (std::uint64_t count = field(file, 56, 2); count > 0; count--, at += entry_size)
    end = std::max({end, at + entry_size, field(file, at + 8, 8) + field(file, at + 32, 8)});
  return end;
}

// Whether a segment of an ELF file is Android's note.
inline bool is_for_android(std::ifstream &file) {
  constexpr std::uint64_t note = 4, android = 0x64696f72646e41; // its name, as a number
  std::uint64_t at = field(file, 32, 8), entry_size = field(file, 54, 2);
  for (std::uint64_t count = field(file, 56, 2); count > 0; count--, at += entry_size)
    if (field(file, at, 4) == note && field(file, field(file, at + 8, 8) + 12, 8) == android)
      return true;
  return false;
}

// Why this process cannot load the file, in the words of onnxcc's Python package, or "".
inline std::string obstacle(const std::filesystem::path &path) {
  using namespace std::string_view_literals;
  std::error_code error;
  if (std::filesystem::is_directory(path, error))
    return "it is a folder, not a compiled library";
  const std::uint64_t size = std::filesystem::file_size(path, error);
  if (error)
    return error == std::errc::no_such_file_or_directory ? "there is no such file" : error.message();
  std::ifstream file(path, std::ios::binary);
  std::string start(std::min<std::uint64_t>(size, 4096), '\0');
  if (!file.read(start.data(), static_cast<std::streamsize>(start.size())))
    return ""; // the loader says why
  auto starts = [&](std::string_view mark) { return start.compare(0, mark.size(), mark) == 0; };
  auto architecture = [](std::uint64_t code, std::uint64_t x86, std::uint64_t arm) {
    return std::string(code == x86 ? "x86_64" : code == arm ? "aarch64" : "unknown");
  };
  std::string made_for;
  if (starts("\177ELF"))
    made_for = architecture(field(file, 18, 2), 62, 183) + (is_for_android(file) ? "-android" : "-linux");
  else if (starts("\xcf\xfa\xed\xfe"))
    made_for = architecture(field(file, 4, 4), 0x1000007, 0x100000c) + "-macos";
  else if (starts("MZ"))
    made_for = architecture(field(file, field(file, 60, 4) + 4, 2), 0x8664, 0xaa64) + "-windows";
  else if (starts("\xca\xfe\xba\xbe") && this_system == "macos"sv)
    return ""; // a universal binary
  else if (starts("version https://git-lfs"))
    return "it is a Git LFS pointer: `git lfs pull` fetches the file itself";
  else if (starts("!<arch>"))
    return "it is a static library: link it into a program, or compile its model to a shared library";
  else if (starts("\0asm"sv))
    return "it is a WebAssembly module: load it from JavaScript, or compile its model for this machine";
  else
    return size ? "it is not a compiled library; `onnxcc compile` makes one of a model" : "it is empty";
  const std::string here = std::string(this_architecture) + "-" + this_system;
  if (size >= 64 && made_for != here)
    return "it is a library for " + made_for + ", and this is " + here;
  return size < 64 || (starts("\177ELF") && size < elf_size(file)) ? "it is truncated" : "";
}

// A new spelling of an absolute path. Given one that it knows, dlopen would return the library
// that it has, though the file was compiled again.
inline std::string new_name(const std::filesystem::path &path) {
  std::random_device random;
  std::string padding;
  for (int step = 0; step < 48; step++)
    padding += random() & 1 ? "/." : "//.";
  return padding + path.string();
}

inline Library open(const std::filesystem::path &path) {
  auto failure = [&](const std::string &cause) {
    return Error(Status::load_failed, "cannot load " + path.string() + ": " + cause);
  };
  std::error_code ignored; // `obstacle` reports a bad path
  auto file = std::filesystem::absolute(path, ignored);
  if (const std::string cause = obstacle(file); !cause.empty())
    throw failure(cause);
#ifdef _WIN32
  HMODULE handle = LoadLibraryW(file.c_str());
  if (!handle)
    throw failure(std::system_category().message(static_cast<int>(GetLastError())));
  std::shared_ptr<void> owner(handle, FreeLibrary);
  auto find = [&](const char *name) { return GetProcAddress(handle, name); };
#else
  const std::string spelt = new_name(file);
  void *handle = dlopen(spelt.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) {
    std::string cause = dlerror();
    throw failure(cause.rfind(spelt + ": ", 0) == 0 ? cause.substr(spelt.size() + 2) : cause);
  }
  std::shared_ptr<void> owner(handle, dlclose);
  auto find = [&](const char *name) { return dlsym(handle, name); };
#endif
  auto require = [&](const char *name) {
    if (!find(name))
      throw failure("it is a library, but not one that onnxcc compiled with no --prefix");
    return AnyFunction(find(name));
  };
  return {ONNXCC_DETAIL_FUNCTIONS(ONNXCC_DETAIL_LOADED, require), owner};
}

template <class T> constexpr ElementType type_of() {
  using E = ElementType;
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "ONNX has no such element type");
  if (std::is_same_v<T, bool>)
    return E::boolean;
  if (std::is_floating_point_v<T>)
    return sizeof(T) == 4 ? E::float32 : E::float64;
  switch (sizeof(T)) {
  case 1: return std::is_signed_v<T> ? E::int8 : E::uint8;
  case 2: return std::is_signed_v<T> ? E::int16 : E::uint16;
  case 4: return std::is_signed_v<T> ? E::int32 : E::uint32;
  default: return std::is_signed_v<T> ? E::int64 : E::uint64;
  }
}

template <> constexpr ElementType type_of<String>() { return ElementType::string; }

constexpr std::size_t size_of(ElementType type) {
  using E = ElementType;
  switch (type) {
  case E::string: return sizeof(String);
  case E::int64: case E::uint64: case E::float64: return 8;
  case E::int32: case E::uint32: case E::float32: return 4;
  case E::int16: case E::uint16: case E::float16: case E::bfloat16: return 2;
  default: return 1;
  }
}

} // namespace detail

// Elements in row-major order, which are never changed. Copies of a Tensor share them.
class Tensor {
public:
  // Owns `values`. A scalar has the shape {}.
  template <class T>
  Tensor(std::vector<T> values, Shape shape) : Tensor(detail::type_of<T>(), std::move(shape), {}) {
    require_size(values.size());
    using Stored = std::vector<std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>>;
    auto owner = std::make_shared<Stored>();
    if constexpr (std::is_same_v<T, bool>)
      owner->assign(values.begin(), values.end());
    else
      *owner = std::move(values);
    data_ = std::shared_ptr<const void>(owner, owner->data());
  }

  Tensor(std::vector<std::string> values, Shape shape)
      : Tensor(ElementType::string, std::move(shape), {}) {
    require_size(values.size());
    auto owner = std::make_shared<std::pair<std::vector<std::string>, std::vector<String>>>();
    owner->first = std::move(values);
    for (const std::string &text : owner->first)
      owner->second.push_back({text.data(), text.size()});
    data_ = std::shared_ptr<const void>(owner, owner->second.data());
  }

  // Refers to the caller's memory, which must last as long as the Tensor is used.
  static Tensor view(ElementType type, const void *data, Shape shape) {
    return {type, std::move(shape), std::shared_ptr<const void>(std::shared_ptr<void>(), data)};
  }
  template <class T> static Tensor view(const T *data, Shape shape) {
    return view(detail::type_of<T>(), data, std::move(shape));
  }

  ElementType type() const noexcept { return type_; }
  const Shape &shape() const noexcept { return shape_; }
  std::size_t size() const noexcept { return size_; }

  // The raw bytes. This works for every element type, even those that C++ lacks.
  const void *bytes() const noexcept { return data_.get(); }
  std::size_t byte_count() const noexcept { return size_ * detail::size_of(type_); }

  template <class T> const T *data() const {
    if (detail::type_of<T>() != type_)
      throw Error(Status::invalid_argument, "the tensor has ONNX's element type " +
                      std::to_string(static_cast<int>(type_)) + ", not " +
                      std::to_string(static_cast<int>(detail::type_of<T>())));
    return static_cast<const T *>(bytes());
  }
  template <class T> std::vector<T> to_vector() const {
    constexpr bool is_text = std::is_same_v<T, std::string> || std::is_same_v<T, std::string_view>;
    const auto *first = data<std::conditional_t<is_text, String, T>>();
    return std::vector<T>(first, first + size_);
  }

private:
  friend class Model;

  Tensor(ElementType type, Shape shape, std::shared_ptr<const void> data)
      : type_(type), shape_(std::move(shape)), data_(std::move(data)) {
    if (shape_.size() > detail::max_rank)
      throw Error(Status::invalid_argument, "a tensor has at most 16 axes");
    size_ = std::count(shape_.begin(), shape_.end(), 0) ? 0 : 1;
    for (std::int64_t size : shape_) {
      if (size < 0 || (size_ && static_cast<std::uint64_t>(size) > SIZE_MAX / 8 / size_))
        throw Error(Status::invalid_argument, "the shape has a negative size, or is too large");
      size_ *= static_cast<std::size_t>(size);
    }
  }

  void require_size(std::size_t count) const {
    if (count != size_)
      throw Error(Status::invalid_argument, "the shape has " + std::to_string(size_) +
                      " elements, but there are " + std::to_string(count));
  }

  ElementType type_;
  Shape shape_;
  std::size_t size_;
  std::shared_ptr<const void> data_;
};

using Sequence = std::vector<Tensor>;

// A tensor or a sequence. Asking for the other throws std::bad_variant_access.
class Value {
public:
  Value(Tensor tensor) : held_(std::move(tensor)) {}
  Value(Sequence sequence) : held_(std::move(sequence)) {}
  bool is_sequence() const noexcept { return std::holds_alternative<Sequence>(held_); }
  const Tensor &tensor() const { return std::get<Tensor>(held_); }
  const Sequence &sequence() const { return std::get<Sequence>(held_); }

private:
  std::variant<Tensor, Sequence> held_;
};

using Values = std::map<std::string, Value>;

// Any number of threads may run one Model at once. Its copies share its threads and workspaces.
class Model {
public:
  // `threads` includes the caller, and is 0 for one per core.
  explicit Model(const std::filesystem::path &library, int threads = 0)
      : Model(detail::open(library), threads) {}

  // Uses a library that is linked in: Model(ONNXCC_LINKED(prefix)).
  explicit Model(detail::Library library, int threads = 0)
      : state_(std::make_shared<State>(std::move(library), threads)) {}

  const std::vector<Port> &inputs() const noexcept { return state_->inputs; }
  const std::vector<Port> &outputs() const noexcept { return state_->outputs; }

  // The outputs are not copied, and may outlive the Model: they keep its library loaded.
  Values run(const Values &inputs) const {
    const auto &ports = state_->inputs;
    std::vector<detail::CValue> given(ports.size());
    std::vector<std::vector<detail::CValue>> items(ports.size());
    for (const auto &input : inputs) {
      std::size_t i = 0;
      while (i < ports.size() && ports[i].name != input.first)
        i++;
      if (i == ports.size())
        throw Error(Status::invalid_input, "the model has no input '" + input.first + "'");
      given[i] = input.second.is_sequence() ? lend(input.second.sequence(), items[i])
                                            : lend(input.second.tensor());
    }
    Results results{state_->library, std::vector<detail::CValue>(outputs().size())};
    state_->run(given, results.values);
    Values named;
    for (std::size_t i = 0; i < outputs().size(); i++)
      if (results.values[i].kind != detail::none)
        named.emplace(outputs()[i].name, results.take(i));
    return named;
  }

private:
  using Handle = std::unique_ptr<void, void (*)(void *)>;

  // Members are destroyed from the last up: contexts, then their threads, then the code.
  struct State {
    detail::Library library;
    detail::COptions options;
    Handle pool;
    std::mutex mutex;
    std::vector<Handle> idle_contexts;
    std::vector<Port> inputs, outputs;

    State(detail::Library opened, int threads)
        : library(std::move(opened)), pool(nullptr, library.api.pool_free) {
      const auto &api = library.api;
      if (api.api_version() > detail::api_version)
        throw Error(Status::load_failed, "the library needs a newer onnxcc.hpp");
      for (std::size_t i = 0; i < api.input_count(); i++)
        inputs.push_back(describe(*api.input(i)));
      for (std::size_t i = 0; i < api.output_count(); i++)
        outputs.push_back(describe(*api.output(i)));
      options.threads = threads;
      pool.reset(options.pool = api.pool_create(threads));
      idle_contexts.push_back(take_context()); // reports a wrong count, CPU or GPU now
    }

    Handle take_context() {
      if (std::lock_guard<std::mutex> lock(mutex); !idle_contexts.empty()) {
        Handle context = std::move(idle_contexts.back());
        idle_contexts.pop_back();
        return context;
      }
      void *created = nullptr;
      std::int32_t status = library.api.context_create(&options, &created);
      Handle context(created, library.api.context_free);
      if (status)
        throw Error(static_cast<Status>(status), library.api.last_error(created));
      return context;
    }

    void run(const std::vector<detail::CValue> &in, std::vector<detail::CValue> &out) {
      Handle context = take_context();
      auto status = library.api.run(context.get(), in.data(), in.size(), out.data(), out.size());
      std::string message = library.api.last_error(context.get());
      std::lock_guard<std::mutex> lock(mutex);
      idle_contexts.push_back(std::move(context));
      if (status)
        throw Error(static_cast<Status>(status), message);
    }
  };

  // Frees the outputs that were not taken.
  struct Results {
    detail::Library library;
    std::vector<detail::CValue> values;

    ~Results() {
      for (auto &value : values)
        library.api.value_free(&value);
    }

    Value take(std::size_t index) {
      std::shared_ptr<Results> owner(new Results{library, std::vector<detail::CValue>(1)});
      std::swap(owner->values[0], values[index]);
      auto share = [&](const detail::CValue &part) {
        return Tensor(static_cast<ElementType>(part.type), Shape(part.shape, part.shape + part.rank),
                      std::shared_ptr<const void>(owner, part.data));
      };
      const detail::CValue &value = owner->values[0];
      if (value.kind == detail::tensor)
        return share(value);
      Sequence items;
      for (std::size_t i = 0; i < value.item_count; i++)
        items.push_back(share(value.items[i]));
      return items;
    }
  };

  static Port describe(const detail::CPort &c) {
    Port port{c.name, static_cast<ElementType>(c.type), {}, {}, c.kind == detail::sequence,
              c.optional != 0, c.has_default != 0};
    if (c.rank >= 0)
      port.shape = Shape(c.shape, c.shape + c.rank);
    for (std::int64_t axis = 0; axis < c.rank; axis++)
      port.axis_names.emplace_back(c.axis_names[axis] ? c.axis_names[axis] : "");
    return port;
  }

  static detail::CValue lend(const Tensor &tensor) {
    detail::CValue value;
    value.kind = detail::tensor;
    value.type = static_cast<std::int32_t>(tensor.type());
    value.rank = static_cast<std::int64_t>(tensor.shape().size());
    std::copy(tensor.shape().begin(), tensor.shape().end(), value.shape);
    value.data = tensor.bytes();
    return value;
  }

  static detail::CValue lend(const Sequence &sequence, std::vector<detail::CValue> &items) {
    for (const Tensor &item : sequence)
      items.push_back(lend(item));
    detail::CValue value;
    value.kind = detail::sequence;
    value.items = items.data();
    value.item_count = items.size();
    return value;
  }

  std::shared_ptr<State> state_;
};

} // namespace onnxcc

#endif
