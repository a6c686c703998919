// RUN: onnxcc opt %s -p partition,share-indices | filecheck %s

%x = graph.input <port = "x", axes = ["", ""]> : f32[32, 40]
%few = graph.input <port = "few", axes = ["", ""]> : f32[3, 40]
%taps = graph.input <port = "taps", axes = ["", ""]> : i64[2, 50]

%y = graph.compute : f32[32, 50] over (%channel < 32, %point < 50) {
  %sum = scalar.reduce add : f32 over (%tap < 2) {
    %at = scalar.load(%taps)[%tap, %point] : i64
    %value = scalar.load(%x)[%channel, %at] : f32
    scalar.yield(%value)
  }
  scalar.yield(%sum)
}
// CHECK: graph.compute : f32[40, 32]
// CHECK: graph.compute : f32[50, 32]
// CHECK: graph.compute : f32[32, 50]

// A near miss: three channels would not fill a vector.
%z = graph.compute : f32[3, 50] over (%c < 3, %p < 50) {
  %total = scalar.reduce add : f32 over (%t < 2) {
    %place = scalar.load(%taps)[%t, %p] : i64
    %element = scalar.load(%few)[%c, %place] : f32
    scalar.yield(%element)
  }
  scalar.yield(%total)
}
// CHECK-NOT: f32[50, 3]
// CHECK: graph.compute : f32[3, 50]

graph.output(%y) <port = "y", axes = ["", ""]>
graph.output(%z) <port = "z", axes = ["", ""]>
