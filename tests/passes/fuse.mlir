// RUN: onnxcc opt %s -p partition,fuse --split-input-file | filecheck %s

// What follows a matmul becomes its epilogue, and the kernel names both nodes.
%x = graph.input <port = "x", axes = ["", ""]> : f32[n, n]
%product = graph.matmul(%x, %x) : f32[n, n] loc("MatMul 'product'")
%y = graph.elementwise tanh(%product) : f32[n, n] loc("Tanh 'y'")
graph.output(%y) <port = "y", axes = ["", ""]>
// CHECK: loop.contract mul <iterators = ["m", "n", "k"]> loc("MatMul 'product'", "Tanh 'y'") lhs
// CHECK: epilogue over ({{.*}}, [[SUM:%[0-9]+]]: f32)
// CHECK-NEXT: scalar.apply tanh([[SUM]])
// CHECK-NOT: loop.nest
// CHECK: graph.output

// -----

// Near miss: a matmul reads each input many times, so what comes before it is stored.
%x = graph.input <port = "x", axes = ["", ""]> : f32[n, n]
%powers = graph.elementwise exp(%x) : f32[n, n] loc("Exp 'powers'")
%y = graph.matmul(%powers, %x) : f32[n, n] loc("MatMul 'y'")
graph.output(%y) <port = "y", axes = ["", ""]>
// CHECK: %powers = loop.alloc : f32[n, n]
// CHECK-NEXT: loop.nest loc("Exp 'powers'") over
// CHECK: loop.contract mul {{.*}} loc("MatMul 'y'") lhs
// CHECK: scalar.load(%powers)

// -----

// Two matmuls around a softmax are attention. Heads that share their keys become an m axis.
%q = graph.input <port = "q", axes = ["", "", ""]> : f32[6, n, 8]
%k = graph.input <port = "k", axes = ["", "", "", ""]> : f32[2, 1, 8, n]
%spread = graph.broadcast(%k) : f32[2, 3, 8, n]
%keys = graph.reshape(%spread) : f32[6, 8, n]
%values = graph.transpose(%keys) <perm = [0, 2, 1]> : f32[6, n, 8]
%products = graph.matmul(%q, %keys) : f32[6, n, n]
%capped = graph.elementwise tanh(%products) : f32[6, n, n]
%shares = graph.softmax(%capped) <axes = [2]> : f32[6, n, n]
%y = graph.matmul(%shares, %values) : f32[6, n, 8]
graph.output(%y) <port = "y", axes = ["", "", ""]>
// CHECK-NOT: f32[6, n, n]
// CHECK: loop.attention <iterators = ["batch", "m", "m", "n", "key", "depth"]> query over ({{%[0-9]+}} < 2, {{%[0-9]+}} < n, {{%[0-9]+}} < 3, {{%[0-9]+}} < 8)
// CHECK: } score over ({{.*}}, [[PRODUCT:%[0-9]+]]: f32)
// CHECK-NEXT: scalar.apply tanh([[PRODUCT]])
// CHECK-NOT: loop.alloc
// CHECK: graph.output
