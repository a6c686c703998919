// RUN: onnxcc opt %s -p quantize --quantize int8 --target avx2 | filecheck %s
// RUN: onnxcc opt %s -p quantize --quantize int8 --target neon | filecheck %s --check-prefix FLOAT
// RUN: onnxcc opt %s -p quantize --quantize int4 | filecheck %s --check-prefix INT4

%x = graph.input <port = "x", axes = ["", ""]> : f32[n, 64]
%w = graph.constant <value = splat 0.5> : f32[64, 96]
%y = graph.matmul(%x, %w) : f32[n, 96]
graph.output(%y) <port = "y", axes = ["", ""]>
// CHECK: graph.reduce add({{.*}}) <axes = [1]> : f64[n, 1]
// CHECK: [[X:%.+]] = graph.words({{.*}}) : i32[n, 32]
// CHECK-NEXT: [[W:%.+]] = graph.dequantize({{.*}}) <bits = 8, block = 8> : i32[32, 96]
// CHECK-NEXT: graph.matmul([[X]], [[W]]) <multiplier = "dot2"> : i32[n, 96]
// FLOAT: [[W:%.+]] = graph.dequantize({{.*}}) <bits = 8, block = 16> : f32[64, 96]
// FLOAT-NEXT: graph.matmul(%x, [[W]]) : f32[n, 96]
// INT4: [[W:%.+]] = graph.dequantize({{.*}}) <bits = 4, block = 32> : f32[64, 96]
// INT4-NEXT: %y = graph.matmul(%x, [[W]]) <int8_blocks = 32>

// Near miss: a classifier's few columns.
%head = graph.constant <value = splat 0.5> : f32[64, 10]
%scores = graph.matmul(%x, %head) : f32[n, 10]
graph.output(%scores) <port = "scores", axes = ["", ""]>
// CHECK: %scores = graph.matmul(%x, %head)
