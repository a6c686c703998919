// RUN: onnxcc opt %s -p unify-axes | filecheck %s

%x = graph.input <port = "x", axes = ["n", "m"]> : f32[n, m]
%w = graph.input <port = "w", axes = ["m", ""]> : f32[m.1, 4]
%bias = graph.input <port = "bias", axes = ["n", ""]> : f32[n.1, 4]
// CHECK: %w = graph.input {{.*}} : f32[m, 4]

// Near miss: `n.1` may be 1. Its check moves up, and it keeps its symbol.
// CHECK-NEXT: %bias = graph.input {{.*}} : f32[n.1, 4]
// CHECK-NEXT: graph.check <condition = max(eq(n.1, n), eq(n.1, 1))
// CHECK-NEXT: %e = graph.elementwise exp(%w) : f32[m, 4]
%e = graph.elementwise exp(%w) : f32[m.1, 4]
graph.check <condition = eq(m, m.1), message = "the inner sizes differ", values = []>
%right = graph.slice(%e) <starts = [0, 0], steps = [1, 1]> : f32[m, 4]
%product = graph.matmul(%x, %right) : f32[n, 4]
graph.check <condition = max(eq(n.1, n), eq(n.1, 1)), message = "cannot broadcast", values = []>
%rows = graph.broadcast(%bias) : f32[n, 4]
%y = graph.elementwise add(%product, %rows) : f32[n, 4]
graph.output(%y) <port = "y", axes = ["", ""]>
// CHECK-NOT: graph.check
