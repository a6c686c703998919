/* Exits with the default number of threads. */
#include "model.h"

int main(void) { return onnxcc_pool_create(0)->threads; }
