// Runs a model through ONNX Runtime's C++ API, and knows nothing of onnxcc.
//
//   run_model MODEL CALLS LENGTH RESULTS THREADS
//
// Each input has a batch of one, and LENGTH along any other free axis. The program makes two passes
// of CALLS calls, prints the times of the second, and saves the first output.
#include <onnxruntime_cxx_api.h>

#include <chrono>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <string>
#include <vector>

static Ort::Value make_input(const std::string &name, const Ort::TypeInfo &type, int64_t length) {
  auto declared = type.GetTensorTypeAndShapeInfo();
  std::vector<int64_t> shape = declared.GetShape();
  for (size_t axis = 0; axis < shape.size(); axis++)
    if (shape[axis] < 0)
      shape[axis] = axis ? length : 1;
  Ort::AllocatorWithDefaultOptions allocator;
  auto value = Ort::Value::CreateTensor(allocator, shape.data(), shape.size(),
                                        declared.GetElementType());
  for (size_t i = 0, count = value.GetTensorTypeAndShapeInfo().GetElementCount(); i < count; i++) {
    if (declared.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
      value.GetTensorMutableData<float>()[i] = float(i % 7) - 3;
    else
      value.GetTensorMutableData<int64_t>()[i] = name == "input_ids" ? 1000 + 37 * i : 1;
  }
  return value;
}

int main(int count, char **arguments) {
  if (count != 6)
    return std::fputs("usage: run_model MODEL CALLS LENGTH RESULTS THREADS\n", stderr), 2;
  int calls = std::stoi(arguments[2]), length = std::stoi(arguments[3]);
  Ort::Env env;
  env.DisableTelemetryEvents();
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(std::stoi(arguments[5]));
  Ort::Session session(env, arguments[1], options);

  std::vector<std::string> names = session.GetInputNames();
  std::vector<const char *> input_names;
  std::vector<Ort::Value> inputs, outputs;
  for (size_t i = 0; i < names.size(); i++) {
    input_names.push_back(names[i].c_str());
    inputs.push_back(make_input(names[i], session.GetInputTypeInfo(i), length));
  }
  std::string first_output = session.GetOutputNames()[0];
  const char *output_name = first_output.c_str();
  auto pass = [&] {
    for (int call = 0; call < calls; call++)
      outputs = session.Run(Ort::RunOptions{nullptr}, input_names.data(), inputs.data(),
                            inputs.size(), &output_name, 1);
  };

  pass();
  auto start = std::chrono::steady_clock::now();
  std::clock_t ticks = std::clock();
  pass();
  std::chrono::duration<double> wall = std::chrono::steady_clock::now() - start;
  std::printf("{\"wall\": %f, \"cpu\": %f}\n", wall.count(),
              double(std::clock() - ticks) / CLOCKS_PER_SEC);
  size_t bytes = outputs[0].GetTensorTypeAndShapeInfo().GetElementCount() * sizeof(float);
  std::ofstream(arguments[4], std::ios::binary)
      .write(reinterpret_cast<const char *>(outputs[0].GetTensorData<float>()), bytes);
}
