// The models and their answers are described in tests/bindings/shared.py.
#undef NDEBUG
#include <cassert>
#include <cstring>
#include <onnxcc.hpp>
#include <thread>

#include "beside.h"
#include "fixed.h"

using namespace onnxcc;
using std::vector;

static_assert(sizeof(detail::CValue) == sizeof(onnxcc_value));
static_assert(sizeof(String) == sizeof(onnxcc_string) && int(ElementType::string) == ONNXCC_STRING);
static_assert(sizeof(detail::CPort) == sizeof(onnxcc_port));
static_assert(offsetof(detail::COptions, pool) == offsetof(onnxcc_options, pool));
static_assert(int(ElementType::float6_e3m2fn) == ONNXCC_FLOAT6_E3M2FN);
static_assert(int(Status::cancelled) == ONNXCC_CANCELLED);

static Values feeds(const vector<std::int64_t> &ids = {1, 0, 1}) {
  static const float x[] = {1, -2, 3, -4, 5, 6};
  return {{"x", Tensor::view(x, {2, 3})},
          {"ids", Tensor(ids, {std::int64_t(ids.size())})},
          {"pieces", Sequence{Tensor(vector<int>{7, 8}, {2})}}};
}

static Values with(const std::string &name, const Value &value) {
  Values values = feeds();
  values.insert_or_assign(name, value);
  return values;
}

static double total(const Values &outputs) { return *outputs.at("total").tensor().data<double>(); }

template <class Action> static bool fails(Status status, const char *text, Action action) {
  try {
    action();
  } catch (const Error &error) {
    return error.status() == status && std::strstr(error.what(), text);
  }
  return false;
}

static void describes_ports(const Model &model) {
  const auto &in = model.inputs();
  assert(in[0].name == "x" && in[0].type == ElementType::float32 && !in[0].is_optional);
  assert((in[0].shape == Shape{-1, 3} && in[0].axis_names == vector<std::string>{"n", ""}));
  assert(in[2].has_default && in[3].is_sequence && in[4].is_optional && in[4].name == "größe");
  assert(model.outputs().size() == 6);
}

static void outputs_outlive_their_model() {
  Values outputs = Model(LOADED).run(feeds());
  const Tensor &picked = outputs.at("picked").tensor();
  assert((picked.shape() == Shape{3, 3}));
  assert((picked.to_vector<float>() == vector<float>{-8, 10, 12, 2, -4, 6, -8, 10, 12}));
  assert((outputs.at("positive").tensor().to_vector<bool>() == vector<bool>{0, 1, 1, 1, 0, 1, 0, 1, 1}));
  const std::uint16_t halves[] = {0x3c00, 0, 0x3c00};
  assert(!std::memcmp(outputs.at("halves").tensor().bytes(), halves, sizeof halves));
  const Sequence &longer = outputs.at("longer").sequence();
  assert((longer.size() == 2 && longer[1].to_vector<int>() == vector<int>{1, 0, 1}));
  assert(total(outputs) == 32 && !outputs.count("echo"));
  outputs.clear();
  assert(!dlopen(LOADED, RTLD_NOW | RTLD_NOLOAD));
}

static void takes_defaults_optionals_and_empty_values(const Model &model) {
  assert(total(model.run(with("scale", Tensor(vector<float>{1}, {})))) == 16);
  Values outputs = model.run(with("größe", Tensor(vector<std::uint8_t>{200}, {1})));
  assert(*outputs.at("echo").tensor().data<std::uint8_t>() == 200);
  assert((model.run(feeds({})).at("picked").tensor().shape() == Shape{0, 3}));
  assert(model.run(with("pieces", Sequence{})).at("longer").sequence().size() == 1);
  assert(Tensor(vector<bool>{false, true}, {2}).data<bool>()[1]);
}

static void passes_every_element_type() {
  Model model(MODELS "/types.so");
  const vector<char> ones(64, 1);
  Values inputs;
  for (const Port &port : model.inputs())
    inputs.emplace(port.name, Tensor::view(port.type, ones.data(), *port.shape));
  Values outputs = model.run(inputs);
  assert(outputs.size() == 25);
  for (const auto &[name, value] : outputs) {
    const Tensor &tensor = value.tensor();
    assert(tensor.byte_count() == tensor.size() * tensor.size());
    assert(!std::memcmp(tensor.bytes(), ones.data(), tensor.byte_count()));
  }
}

static void passes_strings() {
  const vector<std::string> words{"größer", "", std::string("a\0b", 3), "\xff"};
  const String cat{"cats", 3};
  const Values outputs = Model(MODELS "/strings.so").run(
      {{"x", Tensor(words, {4})}, {"items", Sequence{Tensor::view(&cat, {1})}}});
  assert((outputs.at("code").tensor().to_vector<std::int64_t>() == vector<std::int64_t>{2, 3, -1, -1}));
  assert(outputs.at("chosen").tensor().to_vector<std::string_view>()[1] == "none");
  const Sequence &longer = outputs.at("longer").sequence();
  assert(!std::strcmp(longer[0].data<String>()->data, "cat"));
  assert(longer[1].to_vector<std::string>() == words);
  assert(fails(Status::invalid_argument, "3 elements", [&] { Tensor(words, {3}); }));
}

static void reports_errors(const Model &model) {
  const Tensor integers(vector<int>{1, 2, 3}, {1, 3});
  assert(fails(Status::run_failed, "out of range", [&] { model.run(feeds({2})); }));
  assert(fails(Status::invalid_input, "must be float32", [&] { model.run(with("x", integers)); }));
  assert(fails(Status::invalid_input, "no input 'z'", [&] { model.run(with("z", integers)); }));
  assert(fails(Status::invalid_input, "'x' is missing", [&] { model.run({}); }));
  assert(fails(Status::invalid_argument, "element type", [&] { integers.data<float>(); }));
  assert(fails(Status::invalid_argument, "4 elements", [] { Tensor(vector<int>{1}, {4}); }));
  assert(fails(Status::invalid_argument, "negative", [] { Tensor(vector<int>{1}, {-1, -1}); }));
  assert(fails(Status::invalid_argument, "thread count", [] { Model(MODELS "/shared.so", -1); }));
  std::ifstream refusals(MODELS "/wrong/refusals.txt");
  int refused = 0;
  for (std::string name, cause; std::getline(refusals, name, '\t') && std::getline(refusals, cause);) {
    assert(fails(Status::load_failed, cause.c_str(), [&] { Model(MODELS "/wrong/" + name); }));
    refused++;
  }
  assert(refused > 0);
  assert(fails(Status::load_failed, "no --prefix", [] { Model(MODELS "/prefixed.so"); }));
  assert(total(model.run(feeds())) == 32);
}

static void loads_a_replaced_file_anew() {
  namespace fs = std::filesystem;
  const fs::path path = MODELS "/replaced-cpp.so";
  fs::copy_file(MODELS "/shared.so", path);
  Model first(path);
  fs::remove(path);
  fs::copy_file(MODELS "/digits.so", path);
  assert(Model(path).inputs().size() == 1 && first.inputs().size() == 5);
}

static void runs_on_several_threads(const Model &model) {
  vector<std::thread> threads;
  for (int count = 1; count <= 4; count++)
    threads.emplace_back([&model, count] {
      for (int i = 0; i < 100; i++)
        assert(total(model.run(feeds(vector<std::int64_t>(count, 1)))) == 14 * count);
    });
  for (auto &thread : threads)
    thread.join();
}

int main() {
  const Model model(MODELS "/shared.so", 2);
  describes_ports(model);
  outputs_outlive_their_model();
  takes_defaults_optionals_and_empty_values(model);
  passes_every_element_type();
  passes_strings();
  reports_errors(model);
  loads_a_replaced_file_anew();
  runs_on_several_threads(model);
  assert(total(Model(ONNXCC_LINKED(fixed)).run(feeds())) == 48);
  assert(total(Model(ONNXCC_LINKED(beside), 1).run(feeds())) == 32);
}
