// RUN: onnxcc opt %s -p align-attention | filecheck %s

%q = graph.input <port = "q", axes = ["", ""]> : f32[m, 8]
%k = graph.input <port = "k", axes = ["", ""]> : f32[8, n]
%v = graph.input <port = "v", axes = ["", "", ""]> : f32[1, total, 8]
%mask = graph.input <port = "mask", axes = ["", "", ""]> : f32[1, rows, total]
%scores = graph.matmul(%q, %k) : f32[m, n]
%reshaped = graph.reshape(%scores) : f32[1, rows, total]
%masked = graph.elementwise add(%reshaped, %mask) : f32[1, rows, total]
%shares = graph.softmax(%masked) <axes = [2]> : f32[1, rows, total]
%y = graph.matmul(%shares, %v) : f32[1, rows, 8]
graph.output(%y) <port = "y", axes = ["", "", ""]>

// CHECK: graph.sizes <values = [eq(rows, m)*eq(total, n)]>
// CHECK: %y = graph.if
// CHECK: graph.softmax({{.*}}) <axes = [2]> : f32[1, m, n]
// CHECK: } {
// CHECK: graph.softmax({{.*}}) <axes = [2]> : f32[1, rows, total]
