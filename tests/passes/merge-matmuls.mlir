// RUN: onnxcc opt %s -p merge-matmuls | filecheck %s

%x = graph.input <port = "x", axes = ["", ""]> : f32[n, 2]
%wq = graph.constant <value = [1.0, 2.0, 3.0, 4.0]> : f32[2, 2]
%wk = graph.constant <value = [5.0, 6.0, 7.0, 8.0]> : f32[2, 2]
%wv = graph.constant <value = [9.0, 9.0, 9.0, 9.0]> : f32[2, 2]

%q = graph.matmul(%x, %wq) : f32[n, 2] loc("MatMul 'q'")
%k = graph.matmul(%x, %wk) : f32[n, 2] loc("MatMul 'k'")
// CHECK: graph.constant <value = [1.0, 2.0, 5.0, 6.0, 3.0, 4.0, 7.0, 8.0]> : f32[2, 4]
// CHECK-NEXT: [[BOTH:%[0-9]+]] = graph.matmul({{.*}}) : f32[n, 4] loc("MatMul 'q'", "MatMul 'k'")
// CHECK-NEXT: %q = graph.slice([[BOTH]]) <starts = [0, 0]
// CHECK-NEXT: %k = graph.slice([[BOTH]]) <starts = [0, 2]

// Near miss: this matmul would lose its epilogue.
%v = graph.matmul(%x, %wv) : f32[n, 2]
%active = graph.elementwise tanh(%v) : f32[n, 2]
// CHECK-NEXT: %v = graph.matmul(%x, %wv)

%y = graph.concat(%q, %k, %active) <axis = 1> : f32[n, 6]
graph.output(%y) <port = "y", axes = ["", ""]>
