/* Uses two models as Swift would: through their modules, and with no macro. */
@import Thrice;
@import Twice;

int main(void) {
  const float data[] = {1, 2, 3};
  onnxcc_value input = twice_value_tensor(ONNXCC_FLOAT32, data, (int64_t[]){3}, 1);
  onnxcc_value between = twice_value_init(), output = thrice_value_init();
  onnxcc_options options = twice_options_init();
  onnxcc_run_options run_options = thrice_run_options_init();
  onnxcc_context *first, *second;
  if (twice_context_create(&options, &first) || thrice_context_create(&options, &second) ||
      twice_run(first, &input, 1, &between, 1) ||
      thrice_run_with(second, &between, 1, &output, 1, &run_options))
    return 1;
  if (thrice_value_size(&output, 0) != 3 || thrice_value_size(&output, 1) != -1)
    return 2;
  return (int)((float *)output.data)[2];
}
