// RUN: onnxcc opt %s -p lower-precision --provider cuda --precision float16 | filecheck %s

%x = graph.input <port = "x", axes = ["", ""]> : f32[n, 64]
%w = graph.constant <value = splat 0.1> : f32[64, 64]
%huge = graph.constant <value = splat 70000.0> : f32[64, 64]
%tiny = graph.constant <value = splat 1.0e-9> : f32[64, 64]
graph.partition cuda {
  %a = graph.elementwise exp(%x) : f32[n, 64]
  %y = graph.matmul(%a, %w) : f32[n, 64]
  %residual = graph.elementwise add(%y, %a) : f32[n, 64]
  // CHECK: [[A16:%[0-9]+]] = graph.cast(%a) : f16[n, 64]
  // CHECK-NEXT: [[A:%[0-9a-z$]+]] = graph.cast([[A16]]) : f32[n, 64]
  // CHECK-NEXT: graph.constant <value = elided> : f16[64, 64]
  // CHECK-NEXT: [[W:%[0-9a-z$]+]] = graph.constant <value = {{.*}}> : f32[64, 64]
  // CHECK-NEXT: %y = graph.matmul([[A]], [[W]]) <halves = "f16">
  // CHECK-NEXT: %residual = graph.elementwise add(%y, [[A]])

  // Any other reader keeps the exact value.
  %b = graph.elementwise neg(%x) : f32[n, 64]
  %z = graph.matmul(%b, %w) : f32[n, 64]
  %steps = graph.elementwise floor(%b) : f32[n, 64]
  // CHECK: %steps = graph.elementwise floor(%b)

  // Near misses: weights that would overflow, and ones that would vanish.
  %over = graph.matmul(%x, %huge) : f32[n, 64]
  %under = graph.matmul(%x, %tiny) : f32[n, 64]
  // CHECK-NEXT: %over = graph.matmul(%x, %huge) :
  // CHECK-NEXT: %under = graph.matmul(%x, %tiny) :
  graph.yield
}
