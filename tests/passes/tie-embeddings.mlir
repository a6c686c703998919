// RUN: onnxcc opt %s -p partition,pack,tie-embeddings,canonicalize,cse --target avx2 | filecheck %s

%ids = graph.input <port = "ids", axes = [""]> : i64[n]
%table = graph.constant <value = splat 0.5> : f32[256, 8]
%other = graph.constant <value = splat 0.25> : f32[256, 8]
%head = graph.constant <value = splat 0.5> : f32[8, 256]

// The table is the head's transpose, so the lookup reads the head's panels.
%rows = graph.gather(%table, %ids) <axis = 0> : f32[n, 8]
// CHECK-NOT: graph.gather
// CHECK: [[HEAD:%[0-9]+]] = graph.unpack
// CHECK-NEXT: %rows = graph.compute
// CHECK: scalar.load([[HEAD]])

// Near miss: the shape fits, but the values differ.
%more = graph.gather(%other, %ids) <axis = 0> : f32[n, 8]
// CHECK: %more = graph.gather(%other, %ids)

%x = graph.elementwise add(%rows, %more) : f32[n, 8]
%y = graph.matmul(%x, %head) : f32[n, 256]
// CHECK: graph.matmul(%x, [[HEAD]])
graph.output(%y) <port = "y", axes = ["", ""]>
