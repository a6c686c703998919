// RUN: onnxcc opt %s -p partition,pack,canonicalize --target avx2 | filecheck %s
// RUN: onnxcc opt %s -p partition,pack,canonicalize --target avx512 | filecheck %s --check-prefix AVX512
// RUN: onnxcc opt %s -p partition,pack,canonicalize --provider cuda:simulate=1 | filecheck %s --check-prefix CUDA

%x = graph.input <port = "x", axes = ["", ""]> : f32[n, 64]
%fed = graph.input <port = "fed", axes = ["", ""]> : f32[64, 40]
%tall = graph.input <port = "tall", axes = ["", ""]> : f32[32, 64]
%w = graph.constant <value = splat 0.5> : f32[64, 40]
%column = graph.constant <value = elided> : f32[64, 1]

// A panel is two vectors wide on a CPU, and one column on a GPU.
%y = graph.matmul(%x, %w) : f32[n, 40]
// CHECK: %w = graph.constant <value = elided> : f32[3, 64, 16]
// CHECK-NEXT: [[W:%[0-9]+]] = graph.unpack(%w) : f32[64, 40]
// CHECK-NEXT: %y = graph.matmul(%x, [[W]])
// AVX512: %w = graph.constant <value = elided> : f32[2, 64, 32]
// CUDA: %w = graph.constant <value = elided> : f32[40, 64, 1]

// Weights that are fed are packed by each run, if they are sure to meet many rows.
%many = graph.matmul(%tall, %fed) : f32[32, 40]
// CHECK-NEXT: graph.pack(%fed) : f32[3, 64, 16]
// CUDA: %many = graph.matmul(%tall, %fed)

// Near miss: there may be few rows, which read them in place.
%z = graph.matmul(%x, %fed) : f32[n, 40]
// CHECK: %z = graph.matmul(%x, %fed)

// Near miss: a panel of one column would be nearly all padding.
%score = graph.matmul(%x, %column) : f32[n, 1]
// CHECK: %score = graph.matmul(%x, %column)
