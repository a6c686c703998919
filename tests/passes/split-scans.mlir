// RUN: onnxcc opt %s -p split-scans | filecheck %s

%x = graph.input <port = "x", axes = ["", ""]> : f32[n, 9000]
%many = graph.input <port = "many", axes = ["", ""]> : f32[128, 9000]
graph.partition cuda {
  %y = graph.scan add(%x) <axis = 1> : f32[n, 9000]
  // CHECK: [[LOCAL:%[0-9]+]] = graph.scan add({{.*}}) <axis = 2> : f32[n, 18, 512]
  // CHECK-NEXT: [[LAST:%[0-9]+]] = graph.slice([[LOCAL]]) <starts = [0, 0, 511]
  // CHECK-NEXT: graph.scan add([[LAST]]) <axis = 1> : f32[n, 18, 1]
  // CHECK-NEXT: %y = graph.compute

  // Near misses: a length that may be short, and rows enough for all blocks.
  %short = graph.scan add(%x) <axis = 0> : f32[n, 9000]
  %whole = graph.scan add(%many) <axis = 1> : f32[128, 9000]
  // CHECK: %short = graph.scan add(%x)
  // CHECK-NEXT: %whole = graph.scan add(%many)
  graph.yield
}
