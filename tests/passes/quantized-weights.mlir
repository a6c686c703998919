// RUN: onnxcc opt %s -p quantized-weights | filecheck %s

%x = graph.input <port = "x", axes = ["", ""]> : f32[n, 64]
%zero = graph.constant <value = [0.0]> : f32[]
%codes = graph.constant <value = splat 3> : i8[64, 64]
%wide = graph.cast(%codes) : f32[64, 64]
%centered = graph.elementwise sub(%wide, %zero) : f32[64, 64]

%by_column = graph.constant <value = splat 0.5> : f32[1, 64]
%columns.scales = graph.broadcast(%by_column) : f32[64, 64]
%columns.w = graph.elementwise mul(%centered, %columns.scales) : f32[64, 64]
%columns = graph.matmul(%x, %columns.w) : f32[n, 64]
// CHECK: [[W:%.+]] = graph.dequantize({{.*}}) <bits = 8, block = 64> : f32[64, 64]
// CHECK-NEXT: %columns = graph.matmul(%x, [[W]])

// Near miss: each step along k has a scale of its own.
%by_row = graph.constant <value = splat 0.5> : f32[64, 1]
%rows.scales = graph.broadcast(%by_row) : f32[64, 64]
%rows.w = graph.elementwise mul(%centered, %rows.scales) : f32[64, 64]
%rows = graph.matmul(%x, %rows.w) : f32[n, 64]
// CHECK: %rows = graph.matmul(%x, %rows.w)
