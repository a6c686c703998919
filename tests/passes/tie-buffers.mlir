// RUN: onnxcc opt %s -p partition,fuse,tie-buffers --split-input-file | filecheck %s

// The update is the last use of `%sums`, so it writes there. The row that it reads is stored first.
%x = graph.input <port = "x", axes = ["", ""]> : f32[9, 4]
%at = graph.input <port = "at", axes = []> : i64[]
%sums = graph.scan add(%x) <axis = 0> : f32[9, 4]
%row = graph.slice(%sums) <starts = [0, 0], steps = [1, 1]> : f32[1, 4]
%y = graph.update replace(%sums, %row, %at) <follows = [0, 1], axis = 0> : f32[9, 4]
graph.output(%y) <port = "y", axes = ["", ""]>
// CHECK: %sums = loop.alloc : f32[9, 4]
// CHECK: %row = loop.alloc : f32[1, 4]
// CHECK-NOT: loop.alloc
// CHECK: scalar.load(%row)
// CHECK-NEXT: loop.store({{.*}}, %sums)
// CHECK: graph.yield(%sums)

// -----

// Near misses: an output keeps its value, and only a run can tell whether an input may be written.
%x = graph.input <port = "x", axes = ["", ""]> : f32[9, 4]
%row = graph.input <port = "row", axes = ["", ""]> : f32[1, 4]
%at = graph.input <port = "at", axes = []> : i64[]
%once = graph.update replace(%x, %row, %at) <follows = [0, 1], axis = 0> : f32[9, 4]
%twice = graph.update replace(%once, %row, %at) <follows = [0, 1], axis = 0> : f32[9, 4]
graph.output(%once) <port = "once", axes = ["", ""]>
graph.output(%twice) <port = "twice", axes = ["", ""]>
// CHECK: [[ONCE:%once.*]] = loop.alloc(%x) : f32[9, 4]
// CHECK: loop.alloc([[ONCE]]) : f32[9, 4]

// -----

// An append makes room in the buffer that the loop carries.
%x = graph.input <port = "x", axes = [""]> : f32[2]
%go = graph.input <port = "go", axes = []> : i1[]
%y = graph.while(%go, %x) <counter = i, limit = 9> : f32[n] over (%old: f32[count]) {
  %new = graph.update replace(%old, %x) <follows = [0], axis = 0> : f32[count + 2]
  graph.yield(%go, %new)
}
graph.output(%y) <port = "y", axes = [""]>
// CHECK: loop.reuse(%old) : f32[count + 2]
// CHECK-NOT: scalar.load(%old)
