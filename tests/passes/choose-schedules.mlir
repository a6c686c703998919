// RUN: onnxcc opt %s -p choose-schedules --target avx2 | filecheck %s

%x = graph.input <port = "x", axes = ["n"]> : f32[n]
%y = graph.partition cpu : f32[n] {
  %a = loop.alloc : f32[n]
  loop.nest over (%i < n) {
    %element = scalar.load(%x)[%i] : f32
    loop.store(%element, %a)[%i]
  }
  %b = loop.alloc : f32[n]
  loop.nest <schedule = #cpu.generic<vectors = 4> if le(64, n)> over (%i < n) {
    %element = scalar.load(%a)[%i] : f32
    loop.store(%element, %b)[%i]
  }
  graph.yield(%b)
}
graph.output(%y) <port = "y", axes = ["n"]>

// CHECK: loop.nest <schedule = #cpu.generic<vectors = 1, why = "it is no contraction, window or scatter">>
// A schedule that is there is kept, and the default takes the sizes that it leaves out.
// CHECK: loop.nest <schedule = [#cpu.generic<vectors = 4, why = "the IR asks for it"> if le(64, n), #cpu.generic<vectors = 1, why = {{.*}}>]>
