// RUN: onnxcc opt %s -p hoist-broadcasts | filecheck %s

%x = graph.input <port = "x", axes = ["n", "m"]> : f32[n, m]
%other = graph.input <port = "other", axes = ["n", "m"]> : f32[n.1, m.1]

%e = graph.elementwise exp(%x) : f32[n, m]
%rows = graph.softmax(%e) <axes = [1]> : f32[n, m]
%taller = graph.broadcast(%rows) : f32[n.1, m]
graph.output(%taller) <port = "taller", axes = ["", ""]>
// CHECK: [[TALL:%[0-9]+]] = graph.broadcast(%x) : f32[n.1, m]
// CHECK-NEXT: %e = graph.elementwise exp([[TALL]]) : f32[n.1, m]
// CHECK-NEXT: %rows = graph.softmax(%e) <axes = [1]> : f32[n.1, m]
// CHECK-NEXT: graph.output(%rows)

// Near miss: a softmax of a repeated element is not that element's softmax, repeated.
%soft = graph.softmax(%x) <axes = [1]> : f32[n, m]
%wider = graph.broadcast(%soft) : f32[n, m.1]
graph.output(%wider) <port = "wider", axes = ["", ""]>
// CHECK: %wider = graph.broadcast(%soft)

// Near miss: the operand is needed as it is, too.
%kept = graph.elementwise neg(%x) : f32[n, m]
%spread = graph.broadcast(%kept) : f32[n.1, m]
graph.output(%kept) <port = "kept", axes = ["", ""]>
graph.output(%spread) <port = "spread", axes = ["", ""]>
// CHECK: %spread = graph.broadcast(%kept)
