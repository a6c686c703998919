// RUN: onnxcc opt %s -p partition | filecheck %s
// RUN: onnxcc opt %s -p partition --provider cuda:simulate=1 | filecheck %s --check-prefix CUDA

%x = graph.input <port = "x", axes = ["", ""]> : f32[n, 2048]
%powers = graph.elementwise exp(%x) : f32[n, 2048]
%order = graph.sort_rows(%powers) : i64[n]
graph.output(%order) <port = "order", axes = [""]>

// CHECK: %order = graph.partition cpu : i64[n] {
// CHECK-NEXT: %powers = graph.elementwise exp(%x)
// CHECK-NEXT: %order$1 = graph.sort_rows(%powers)
// CHECK-NEXT: graph.yield(%order$1)

// Near miss: the GPU does not order whole rows.
// CUDA: %powers = graph.partition cuda
// CUDA-NEXT: graph.elementwise exp(%x)
// CUDA: %order = graph.partition cpu
// CUDA-NEXT: graph.sort_rows(%powers)
