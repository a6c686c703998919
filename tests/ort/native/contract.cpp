// Prints what ONNX Runtime's C++ API does, so that two implementations can be compared.
// It runs in the folder of the models that contract_models.py writes.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <future>
#include <iostream>
#include <sstream>
#include <thread>

using Shape = std::vector<int64_t>;
using Names = std::vector<const char *>;
using Values = std::vector<Ort::Value>;
using Options = Ort::SessionOptions;

static Ort::Env *env;
static const OrtApi &api() { return Ort::GetApi(); }
static Ort::AllocatorWithDefaultOptions heap() { return {}; }
static Ort::MemoryInfo cpu() {
  return Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
}

template <class T> static std::string list(const T &items) {
  std::ostringstream text;
  for (const auto &item : items)
    text << (text.tellp() ? "," : "") << item;
  return "[" + text.str() + "]";
}

static std::string text_of(const Ort::Value &value) {
  if (!value.HasValue())
    return "none";
  std::vector<std::string> parts;
  if (!value.IsTensor()) {
    for (size_t i = 0; i < value.GetCount(); i++)
      parts.push_back(text_of(value.GetValue(int(i), heap())));
    return "kind" + std::to_string(value.GetTypeInfo().GetONNXType()) + list(parts);
  }
  auto info = value.GetTensorTypeAndShapeInfo();
  std::string head = "type" + std::to_string(info.GetElementType()) + list(info.GetShape());
  size_t count = info.GetElementCount();
  if (info.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) {
    for (size_t i = 0; i < count; i++)
      parts.push_back("'" + value.GetStringTensorElement(i) + "'");
    return head + list(parts);
  }
  if (info.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
    return head + list(std::vector<float>(value.GetTensorData<float>(),
                                          value.GetTensorData<float>() + count));
  auto *bytes = static_cast<const uint8_t *>(value.GetTensorRawData());
  return head + list(std::vector<int>(bytes, bytes + value.GetTensorSizeInBytes()));
}

static std::string text_of(const Values &values) {
  std::vector<std::string> parts;
  for (const auto &value : values)
    parts.push_back(text_of(value));
  return list(parts);
}

static std::string text_of(Ort::ConstTypeInfo type) {
  switch (type.GetONNXType()) {
  case ONNX_TYPE_SEQUENCE:
    return "seq(" + text_of(type.GetSequenceTypeInfo().GetSequenceElementType().GetConst()) + ")";
  case ONNX_TYPE_MAP:
    return "map(" + std::to_string(type.GetMapTypeInfo().GetMapKeyType()) + "," +
           text_of(type.GetMapTypeInfo().GetMapValueType().GetConst()) + ")";
  case ONNX_TYPE_OPTIONAL:
    return "optional(" + text_of(type.GetOptionalTypeInfo().GetOptionalElementType().GetConst()) +
           ")";
  default:
    auto info = type.GetTensorTypeAndShapeInfo();
    return "type" + std::to_string(info.GetElementType()) + list(info.GetShape()) +
           list(info.GetSymbolicDimensions());
  }
}

// The messages are each implementation's own, and so are some of the codes.
template <class Function>
static void show(const std::string &name, Function function, bool with_code = true) {
  std::ostringstream line;
  try {
    line << function();
  } catch (const Ort::Exception &error) {
    line << "error " << (with_code ? int(error.GetOrtErrorCode()) : 0);
  }
  std::cout << name << ": " << line.str() << std::endl;
}
#define SHOW(name, ...) show(name, [&] { return __VA_ARGS__; })
#define REFUSED(name, ...) show(name, [&] { return (void)(__VA_ARGS__), "accepted"; })
#define FAILS(name, ...) show(name, [&] { return (void)(__VA_ARGS__), "accepted"; }, false)

template <class T = float> static Ort::Value tensor(Shape shape, std::vector<T> elements) {
  auto value = Ort::Value::CreateTensor<T>(heap(), shape.data(), shape.size());
  std::copy(elements.begin(), elements.end(), value.template GetTensorMutableData<T>());
  return value;
}

static Ort::Value strings(Names texts) {
  int64_t count = int64_t(texts.size());
  auto value = Ort::Value::CreateTensor(heap(), &count, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING);
  value.FillStringTensor(texts.data(), texts.size());
  return value;
}

template <class... T> static Values values(T &&...each) {
  Values all;
  (all.push_back(std::move(each)), ...);
  return all;
}

static Values run(Ort::Session &session, Names inputs, const Values &given, Names outputs,
                  const Ort::RunOptions &options = Ort::RunOptions{nullptr}) {
  return session.Run(options, inputs.data(), given.data(), given.size(), outputs.data(),
                     outputs.size());
}

// Options with one chain of calls, which as such has the type of a base class.
#define WITH(...)                                                                                  \
  [&] {                                                                                            \
    Options options;                                                                               \
    options.__VA_ARGS__;                                                                           \
    return options;                                                                                \
  }()

static Ort::Session open(const char *path, const Options &options = Options()) {
  return {*env, path, options};
}

static std::string contents(const char *path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

static std::string ports_of(const Ort::Session &session) {
  std::vector<std::string> parts;
  for (size_t i = 0; i < session.GetInputCount(); i++)
    parts.push_back("in " + session.GetInputNames()[i] + " " +
                    text_of(session.GetInputTypeInfo(i).GetConst()));
  for (size_t i = 0; i < session.GetOverridableInitializerCount(); i++)
    parts.push_back("default " +
                    std::string(session.GetOverridableInitializerNameAllocated(i, heap()).get()) +
                    " " + text_of(session.GetOverridableInitializerTypeInfo(i).GetConst()));
  for (size_t i = 0; i < session.GetOutputCount(); i++)
    parts.push_back("out " + session.GetOutputNames()[i] + " " +
                    text_of(session.GetOutputTypeInfo(i).GetConst()));
  return list(parts);
}

static Values row(float first = 1) { return values(tensor({1, 2}, {first, 2})); }

static void options_and_memory() {
  Options options;
  options.AddConfigEntry("key", "first").AddConfigEntry("key", "value");
  auto copy = options.Clone();
  options.AddConfigEntry("later", "1");
  SHOW("config entry", copy.GetConfigEntry("key") + std::to_string(copy.HasConfigEntry("later")));
  REFUSED("absent config entry", copy.GetConfigEntry("later"));
  REFUSED("optimisation level", options.SetGraphOptimizationLevel(GraphOptimizationLevel(7)));
  REFUSED("unknown provider", options.AppendExecutionProvider("Abacus"));
  FAILS("CUDA without a GPU", options.AppendExecutionProvider_CUDA(OrtCUDAProviderOptions()));
  SHOW("last provider", Ort::GetAvailableProviders().back());
  SHOW("first device", env->GetEpDevices().front().EpName());
  Ort::RunOptions running;
  running.SetRunTag("tag").SetRunLogSeverityLevel(3).SetRunLogVerbosityLevel(2).AddConfigEntry("a",
                                                                                               "b");
  SHOW("run options", running.GetRunTag() + std::to_string(running.GetRunLogSeverityLevel()) +
                          std::to_string(running.GetRunLogVerbosityLevel()) +
                          running.GetConfigEntry("a"));
  auto memory = cpu();
  SHOW("memory",
       memory.GetAllocatorName() + list(Shape{memory.GetAllocatorType(), memory.GetDeviceId(),
                                              memory.GetMemoryType(), memory.GetDeviceType()}));
  SHOW("equal memory",
       list(Shape{memory == cpu(),
                  memory == Ort::MemoryInfo("Cuda", OrtArenaAllocator, 0, OrtMemTypeDefault)}));
  SHOW("alignment", uintptr_t(heap().GetAllocation(100).get()) % 64);
  Ort::KeyValuePairs pairs;
  pairs.Add("a", "1"), pairs.Add("b", "2"), pairs.Add("a", "3"), pairs.Remove("b");
  SHOW("pairs", pairs.GetValue("a") + std::to_string(pairs.GetKeyValuePairs().size()));
}

struct Counting : OrtAllocator {
  int live = 0;
  Counting() : OrtAllocator{} {
    version = ORT_API_VERSION;
    Alloc = [](OrtAllocator *self, size_t bytes) {
      return static_cast<Counting *>(self)->live++, malloc(bytes);
    };
    Free = [](OrtAllocator *self, void *data) {
      static_cast<Counting *>(self)->live--, free(data);
    };
    Info = [](const OrtAllocator *) -> const OrtMemoryInfo * { return heap().GetInfo(); };
  }
};

static void tensors() {
  float data[4] = {1, 2, 3, 4};
  Shape square{2, 2}, wide{2, 3}, negative{-1}, huge{1LL << 40, 1LL << 40};
  auto borrowed = Ort::Value::CreateTensor<float>(cpu(), data, 4, square.data(), 2);
  SHOW("borrowed data", borrowed.GetTensorData<float>() == data);
  SHOW("element", borrowed.At<float>({1, 0}));
  REFUSED("element outside", borrowed.At<float>({2, 0}));
  REFUSED("short buffer", Ort::Value::CreateTensor<float>(cpu(), data, 4, wide.data(), 2));
  FAILS("negative size", Ort::Value::CreateTensor<float>(heap(), negative.data(), 1));
  FAILS("huge size", Ort::Value::CreateTensor<float>(heap(), huge.data(), 2));
  FAILS("items of a tensor", borrowed.GetCount());
  SHOW("scalar", text_of(tensor({}, {5})));
  SHOW("empty", text_of(tensor({0, 3}, {})));
  Counting counting;
  {
    auto own = Ort::Value::CreateTensor<float>(&counting, square.data(), 2);
    auto deleted = Ort::Value::CreateTensor(&counting, counting.Alloc(&counting, 16), 16,
                                            square.data(), 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
    SHOW("own allocator", counting.live);
  }
  SHOW("own allocator at the end", counting.live);

  auto texts = strings({"ab", "", "d\xc3\xa9j\xc3\xa0"});
  texts.FillStringTensorElement("longer", 0);
  memcpy(texts.GetResizedStringTensorElementBuffer(1, 3), "xyz", 3);
  std::string all(texts.GetStringTensorDataLength(), ' ');
  std::vector<size_t> offsets(3);
  texts.GetStringTensorContent(all.data(), all.size(), offsets.data(), 3);
  SHOW("strings", all + list(offsets) + text_of(texts));
  REFUSED("string outside", texts.GetStringTensorElement(3));
  FAILS("short buffer for strings", texts.GetStringTensorContent(all.data(), 2, offsets.data(), 3));
  FAILS("too few strings", texts.FillStringTensor(Names{"a"}.data(), 1));
  SHOW("map", text_of(Ort::Value::CreateMap(strings({"b", "a", "b"}), tensor({3}, {1, 2, 3}))));
  FAILS("uneven map", Ort::Value::CreateMap(strings({"a"}), tensor({2}, {1, 2})));
  FAILS("mixed sequence", Ort::Value::CreateSequence(values(tensor({1}, {1}), strings({"a"}))));
}

static void sessions() {
  auto session = open("layer.onnx");
  SHOW("ports", ports_of(session));
  FAILS("port outside", session.GetInputTypeInfo(1));
  auto metadata = session.GetModelMetadata();
  SHOW("metadata", list(Names{metadata.GetProducerNameAllocated(heap()).get(),
                              metadata.GetDomainAllocated(heap()).get(),
                              metadata.GetGraphNameAllocated(heap()).get(),
                              metadata.GetDescriptionAllocated(heap()).get(),
                              metadata.GetGraphDescriptionAllocated(heap()).get()}) +
                       std::to_string(metadata.GetVersion()));
  SHOW("custom metadata",
       std::string(metadata
                       .LookupCustomMetadataMapAllocated(
                           metadata.GetCustomMetadataMapKeysAllocated(heap()).at(0).get(), heap())
                       .get()));
  SHOW("absent metadata", !metadata.LookupCustomMetadataMapAllocated("absent", heap()));
  SHOW("run", text_of(run(session, {"x"}, values(tensor({2, 2}, {1, 2, 3, 4})), {"y", "z"})));
  SHOW("outputs by name", text_of(run(session, {"x"}, row(), {"z", "y"})));
  SHOW("empty batch", text_of(run(session, {"x"}, values(tensor({0, 2}, {})), {"y"})));
  REFUSED("unknown input", run(session, {"w"}, row(), {"y"}));
  REFUSED("unknown output", run(session, {"x"}, row(), {"w"}));
  REFUSED("no output", run(session, {"x"}, row(), {}));
  REFUSED("wrong type", run(session, {"x"}, values(tensor<double>({1, 2}, {1, 2})), {"y"}));
  REFUSED("wrong rank", run(session, {"x"}, values(tensor({2}, {1, 2})), {"y"}));
  REFUSED("wrong size", run(session, {"x"}, values(tensor({1, 3}, {1, 2, 3})), {"y"}));
  FAILS("missing input", run(session, {}, {}, {"y"}));
  auto into = [&](Ort::Value output) {
    session.Run(Ort::RunOptions(), Names{"x"}.data(), row().data(), 1, Names{"y"}.data(), &output,
                1);
    return text_of(output);
  };
  SHOW("given output", into(tensor({1, 2}, {0, 0})));
  FAILS("given output of a wrong shape", into(tensor({2, 2}, {})));
  auto survivors = run(session, {"x"}, row(), {"y"});
  session = Ort::Session(nullptr);
  SHOW("output after its session", text_of(survivors));

  std::string bytes = contents("layer.onnx");
  Ort::Session from_bytes(*env, bytes.data(), bytes.size(), WITH(SetIntraOpNumThreads(1)));
  bytes.assign(bytes.size(), 0);
  SHOW("from bytes", text_of(run(from_bytes, {"x"}, row(), {"y"})));
  REFUSED("no file", open("absent.onnx"));
  REFUSED("no model", open("text.onnx"));
  FAILS("unknown operator", open("unknown.onnx"));
  FAILS("cancelled load", open("layer.onnx", WITH(SetLoadCancellationFlag(true))));

  Options fixed = WITH(SetExecutionMode(ORT_PARALLEL));
  Ort::ThrowOnError(api().AddFreeDimensionOverrideByName(fixed, "n", 3));
  SHOW("fixed size", ports_of(open("layer.onnx", fixed)));
  float other[4] = {10, 0, 0, 10};
  auto weights = Ort::Value::CreateTensor<float>(cpu(), other, 4, Shape{2, 2}.data(), 2);
  auto replaced = open("layer.onnx", WITH(AddInitializer("w", weights)));
  SHOW("given initializer", text_of(run(replaced, {"x"}, row(), {"y"})));
  auto external = open("external.onnx");
  SHOW("external data", text_of(run(external, {"x"}, row(), {"y"})));
  external = open("external.onnx",
                  WITH(AddExternalInitializersFromFilesInMemory(
                      {"external.data"}, {reinterpret_cast<char *>(other)}, {sizeof other})));
  SHOW("external data in memory", text_of(run(external, {"x"}, row(), {"y"})));

  auto profiled =
      open("layer.onnx", WITH(EnableProfiling("trace").SetOptimizedModelFilePath("saved.onnx")));
  SHOW("profiled run", text_of(run(profiled, {"x"}, row(), {"y"})));
  std::string trace = profiled.EndProfilingAllocated(heap()).get();
  SHOW("trace", contents(trace.c_str()).find("model_run") != std::string::npos);
  SHOW("saved model", contents("saved.onnx").empty());
  remove("saved.onnx");
}

static void every_type() {
  auto session = open("types.onnx");
  for (size_t i = 0; i < session.GetInputCount(); i++)
    SHOW("type of " + session.GetInputNames()[i], text_of(session.GetInputTypeInfo(i).GetConst()));
  auto input_names = session.GetInputNames(), output_names = session.GetOutputNames();
  Names inputs, outputs;
  Values given;
  for (size_t i = 0; i < input_names.size(); i++) {
    auto type = session.GetInputTypeInfo(i).GetTensorTypeAndShapeInfo().GetElementType();
    given.push_back(Ort::Value::CreateTensor(heap(), Shape{4}.data(), 1, type));
    auto *bytes = static_cast<uint8_t *>(given.back().GetTensorMutableRawData());
    for (size_t at = 0; at < given.back().GetTensorSizeInBytes(); at++)
      bytes[at] = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL ? at % 2 : uint8_t(0x39 + at % 7);
    inputs.push_back(input_names[i].c_str());
  }
  for (const auto &name : output_names)
    outputs.push_back(name.c_str());
  auto results = run(session, inputs, given, outputs);
  for (size_t i = 0; i < results.size(); i++)
    SHOW(output_names[i], text_of(results[i]));
}

static void containers() {
  auto session = open("containers.onnx");
  SHOW("ports of containers", ports_of(session));
  auto given = values(strings({"b", "zzz", ""}),
                      Ort::Value::CreateSequence(values(tensor({1}, {1}), tensor({2}, {2, 3}))),
                      Ort::Value::CreateMap(strings({"c", "a"}), tensor({2}, {3, 1})),
                      tensor({2, 2}, {1, 2, 3, 4}), tensor({1}, {7}));
  Names inputs{"words", "items", "features", "scores", "maybe"};
  for (const char *name :
       {"codes", "doubled", "longer", "vector", "by_label", "by_number", "has", "same"})
    SHOW(name, text_of(run(session, inputs, given, {name})));
  auto texts = strings({"", "", "", "", "", ""});
  session.Run(Ort::RunOptions(), inputs.data(), given.data(), given.size(), Names{"doubled"}.data(),
              &texts, 1);
  SHOW("given output of strings", text_of(texts));
  given.pop_back();
  SHOW("absent optional", text_of(run(session, inputs, given, {"has", "same"})));
  std::swap(given[1], given[2]);
  FAILS("map for a sequence", run(session, inputs, given, {"has"}));
}

// onnxcc runs these in its Python.
static void beyond_one_library() {
  auto joining = open("joining.onnx");
  auto given = values(strings({"a", "\xc3\xa9"}),
                      Ort::Value::CreateMap(strings({"c", "a"}), tensor({2}, {3, 1})));
  SHOW("operator on strings",
       text_of(run(joining, {"words", "features"}, given, {"joined", "by_label"})));
  auto summing = open("summing.onnx");
  for (Shape shape : {Shape{4}, Shape{2, 2}})
    SHOW("rank " + std::to_string(shape.size()),
         text_of(run(summing, {"x"}, values(tensor(shape, {1, 2, 3, 4})), {"y"})));
  REFUSED("wrong type for any rank", run(summing, {"x"}, values(tensor<int32_t>({1}, {1})), {"y"}));
  auto shifting = open("shifting.onnx");
  SHOW("ports with a default", ports_of(shifting));
  SHOW("default", text_of(run(shifting, {"x"}, row(), {"y"})));
  SHOW("fed default", text_of(run(shifting, {"x", "shift"},
                                  values(std::move(row()[0]), tensor({2}, {5, 6})), {"y"})));
}

static void bindings() {
  auto session = open("layer.onnx");
  Ort::IoBinding binding(session);
  Ort::Allocator allocator(session, cpu());
  auto z = Ort::Value::CreateTensor<float>(allocator, Shape{1, 2}.data(), 2);
  binding.BindInput("x", row()[0]);
  binding.BindOutput("z", z);
  binding.BindOutput("y", cpu());
  binding.SynchronizeInputs();
  session.Run(Ort::RunOptions(), binding);
  binding.SynchronizeOutputs();
  SHOW("bound outputs",
       list(binding.GetOutputNames()) + text_of(binding.GetOutputValues()) + text_of(z));
  binding.BindInput("x", z);
  binding.ClearBoundOutputs();
  binding.BindOutput("y", cpu());
  session.Run(Ort::RunOptions(), binding);
  SHOW("output as input", text_of(binding.GetOutputValues()));
  binding.ClearBoundInputs();
  FAILS("nothing bound", session.Run(Ort::RunOptions(), binding));
}

static void threads() {
  auto session = open("counting.onnx", WITH(SetIntraOpNumThreads(3)));
  auto count = [&](int64_t steps, const Ort::RunOptions &options) {
    return run(session, {"steps"}, values(tensor<int64_t>({}, {steps})), {"total"}, options)[0]
        .GetTensorData<float>()[0];
  };
  std::atomic<int> right{0};
  std::vector<std::thread> workers;
  for (int id = 0; id < 4; id++)
    workers.emplace_back([&, id] {
      for (int turn = 0; turn < 25; turn++) {
        right += count(id + turn, Ort::RunOptions()) == float(id + turn);
        auto own = open("layer.onnx");
        right +=
            run(own, {"x"}, row(float(id)), {"y"})[0].GetTensorData<float>()[0] == float(id + 6);
      }
    });
  for (auto &worker : workers)
    worker.join();
  SHOW("concurrent runs", right.load());

  Ort::RunOptions stopping;
  std::thread stopper(
      [&] { std::this_thread::sleep_for(std::chrono::milliseconds(50)), stopping.SetTerminate(); });
  REFUSED("terminated run", count(INT64_MAX, stopping));
  stopper.join();
  REFUSED("run after terminating", count(1, stopping));
  SHOW("run after resuming", count(2, stopping.UnsetTerminate()));

  auto steps = tensor<int64_t>({}, {9});
  Ort::Value total(nullptr);
  const char *input = "steps", *output = "total";
  std::promise<size_t> done;
  session.RunAsync(
      stopping, &input, &steps, 1, &output, &total, 1,
      [](void *state, OrtValue **, size_t outputs, OrtStatus *status) {
        static_cast<std::promise<size_t> *>(state)->set_value(Ort::Status(status).IsOK() ? outputs
                                                                                         : 0);
      },
      &done);
  SHOW("asynchronous outputs", done.get_future().get());
  SHOW("asynchronous run", text_of(total));
}

int main() {
  Ort::Env environment(ORT_LOGGING_LEVEL_FATAL, "contract");
  env = &environment;
  for (auto part : {options_and_memory, tensors, sessions, every_type, containers,
                    beyond_one_library, bindings, threads})
    part();
  std::cerr << Ort::GetBuildInfoString() << std::endl;
}
