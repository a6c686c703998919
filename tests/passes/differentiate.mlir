// RUN: onnxcc opt %s -p differentiate | filecheck %s

%x = graph.input <port = "x", axes = ["", ""]> : f32[n, 4]
%w = graph.input <port = "w", axes = ["", ""]> : f32[4, 8]
%unused = graph.input <port = "unused", axes = [""]> : f32[n]

%product = graph.matmul(%x, %w) : f32[n, 8]
%y = graph.elementwise sin(%product) : f32[n, 8]
%by_w, %by_unused = graph.gradient(%y, %w, %unused) : f32[4, 8], f32[n]
graph.output(%by_w) <port = "by_w", axes = ["", ""]>
graph.output(%by_unused) <port = "by_unused", axes = [""]>

// The gradient by x is not asked for, so there is one new matmul.
// CHECK: %product = graph.matmul
// CHECK: graph.elementwise cos(%product)
// CHECK: graph.transpose(%x)
// CHECK-NEXT: %by_w = graph.matmul
// CHECK-NOT: graph.matmul

// What the result does not depend on gets zeros.
// CHECK: graph.constant <value = [0.0]>
// CHECK-NEXT: %by_unused = graph.broadcast
// CHECK-NOT: graph.gradient
