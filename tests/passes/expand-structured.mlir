// RUN: onnxcc opt %s -p expand-structured | filecheck %s

%x = graph.input <port = "x", axes = ["", ""]> : f32[n, 4]
%y = graph.partition cpu : f32[n, n] {
  %gram = loop.alloc : f32[n, n]
  loop.contract mul <iterators = ["m", "n", "k"]> lhs over (%i < n, %k < 4) {
    %a = scalar.load(%x)[%i, %k] : f32
    scalar.yield(%a)
  } rhs over (%j < n, %k < 4) {
    %b = scalar.load(%x)[%j, %k] : f32
    scalar.yield(%b)
  } epilogue over (%i < n, %j < n, %sum: f32) {
    loop.store(%sum, %gram)[%i, %j]
  }
  graph.yield(%gram)
}
graph.output(%y) <port = "y", axes = ["", ""]>

// CHECK: loop.nest over ([[I:%[0-9]+]] < n, [[J:%[0-9]+]] < n)
// CHECK-NEXT: [[SUM:%[0-9]+]] = scalar.reduce add : f32 over ([[K:%[0-9]+]] < 4)
// CHECK-NEXT: scalar.load(%x){{.}}[[I]], [[K]]]
// CHECK-NEXT: scalar.load(%x){{.}}[[J]], [[K]]]
// CHECK-NEXT: scalar.apply mul
// CHECK: loop.store([[SUM]], %gram)
