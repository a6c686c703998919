// RUN: onnxcc opt %s -p find-appends | filecheck %s

// A concat onto a carried value is an update along the leading axis, and stays along another.
%x = graph.input <port = "x", axes = ["", ""]> : f32[2, 2]
%go = graph.input <port = "go", axes = []> : i1[]
%taller, %wider = graph.while(%go, %x, %x) <counter = i, limit = 9> : f32[m, 2], f32[2, n] over (%tall: f32[rows, 2], %wide: f32[2, columns]) {
  %below = graph.concat(%tall, %x) <axis = 0> : f32[rows + 2, 2]
  %beside = graph.concat(%wide, %x) <axis = 1> : f32[2, columns + 2]
  graph.yield(%go, %below, %beside)
}
%joined = graph.concat(%taller, %x) <axis = 0> : f32[m + 2, 2]
graph.output(%joined) <port = "joined", axes = ["", ""]>
graph.output(%wider) <port = "wider", axes = ["", ""]>
// CHECK: %below = graph.update replace(%tall, %x) <follows = [0, 1], axis = 0>
// CHECK-NEXT: %beside = graph.concat(%wide, %x)
// CHECK: %joined = graph.concat(%taller, %x)
