// RUN: onnxcc opt %s -p attention-operands | filecheck %s

%q = graph.input <port = "q", axes = ["", "", ""]> : f32[2, n, 8]
%caches = graph.input <port = "caches", axes = ["", "", "", ""]> : f32[3, 2, n, 8]
%half = graph.constant <value = [0.5]> : f32[]
%tiny = graph.constant <value = [1.0e-20]> : f32[]
%last = graph.constant <value = [-1]> : i64[]
%beyond = graph.constant <value = [3]> : i64[]
graph.partition cuda {
  %k = graph.gather(%caches, %last) <axis = 0> : f32[2, n, 8]
  // CHECK: graph.slice(%caches) <starts = [2, 0, 0, 0]
  // CHECK-NEXT: %k = graph.reshape

  // Near miss: this one must fail when it runs.
  %v = graph.gather(%caches, %beyond) <axis = 0> : f32[2, n, 8]
  // CHECK-NEXT: %v = graph.gather

  %a = graph.elementwise mul(%q, %half) : f32[2, n, 8]
  %b = graph.elementwise mul(%half, %k) : f32[2, n, 8]
  %t = graph.transpose(%b) <perm = [0, 2, 1]> : f32[2, 8, n]
  %s = graph.matmul(%a, %t) : f32[2, n, n]
  %p = graph.softmax(%s) <axes = [2]> : f32[2, n, n]
  %y = graph.matmul(%p, %v) : f32[2, n, 8]
  // CHECK: [[T:%[a-z0-9]+]] = graph.transpose(%k)
  // CHECK-NEXT: [[DOTS:%[0-9]+]] = graph.matmul(%q, [[T]])
  // CHECK-NEXT: [[SCALE:%[0-9]+]] = graph.constant <value = [0.25]>
  // CHECK-NEXT: %s = graph.elementwise mul([[DOTS]], [[SCALE]])

  // Near misses: a scale that prevents an overflow, and a matmul outside attention.
  %u = graph.transpose(%v) <perm = [0, 2, 1]> : f32[2, 8, n]
  %c = graph.elementwise mul(%y, %tiny) : f32[2, n, 8]
  %s2 = graph.matmul(%c, %u) : f32[2, n, n]
  %p2 = graph.softmax(%s2) <axes = [2]> : f32[2, n, n]
  %y2 = graph.matmul(%p2, %v) : f32[2, n, 8]
  %d = graph.elementwise mul(%y2, %half) : f32[2, n, 8]
  %z = graph.matmul(%d, %u) : f32[2, n, n]
  // CHECK: %s2 = graph.matmul(%c, %u)
  // CHECK: %z = graph.matmul(%d, %u)
  graph.yield
}
