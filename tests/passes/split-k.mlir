// RUN: onnxcc opt %s -p partition,split-k | filecheck %s

%a = graph.input <port = "a", axes = ["", ""]> : f32[8, 20000]
%b = graph.input <port = "b", axes = ["", ""]> : f32[20000, 8]
%wide = graph.input <port = "wide", axes = ["", ""]> : f32[20000, 64]
%c = graph.input <port = "c", axes = ["", ""]> : f32[8, 8192]
%d = graph.input <port = "d", axes = ["", ""]> : f32[8192, 8]

// Four whole parts, and the rest.
%deep = graph.matmul(%a, %b) : f32[8, 8]
// CHECK: [[PARTS:%[0-9]+]] = graph.matmul({{.*}}) : f32[4, 8, 8]
// CHECK-NEXT: graph.reduce add([[PARTS]]) <axes = [0]> : f32[1, 8, 8]
// CHECK: graph.matmul({{.*}}) : f32[8, 8]

// Near misses: columns that threads can share, and too few parts.
%shared = graph.matmul(%a, %wide) : f32[8, 64]
%short = graph.matmul(%c, %d) : f32[8, 8]
// CHECK: %shared = graph.matmul(%a, %wide)
// CHECK-NEXT: %short = graph.matmul(%c, %d)
