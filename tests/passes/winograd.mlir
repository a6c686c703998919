// RUN: onnxcc opt %s -p partition,winograd --target avx2 | filecheck %s

%x = graph.input <port = "x", axes = ["", "", "", ""]> : f32[1, 56, 56, 64]
%w = graph.constant <value = splat 0.3> : f32[576, 64]
%infinite = graph.constant <value = splat inf> : f32[576, 64]
%halves = graph.constant <value = splat 0.5> : f32[576, 64]

%y = graph.conv(%x, %w) <window = [3, 3], strides = [1, 1], dilations = [1, 1], pads = [1, 1], groups = 1> : f32[1, 56, 56, 64]
// CHECK: %[[SAFE:.*]] = graph.compute : i1[1, 56, 56]
// CHECK: <tile = 2, pads = [1, 1]> : f32[1, 28, 28, 16, 64]
// CHECK: graph.matmul({{.*}}) : f32[16, 784, 64]
// CHECK: %[[TILES:.*]] = {{.*}} <tile = 2> : f32[1, 56, 56, 64]
// CHECK: %y = graph.compute
// CHECK: scalar.load(%[[SAFE]])
// CHECK: scalar.load(%[[TILES]])
// CHECK: scalar.reduce add

// Near misses: a stride, weights whose transform would be NaN, and sums that can be exact.
%strided = graph.conv(%x, %w) <window = [3, 3], strides = [2, 2], dilations = [1, 1], pads = [1, 1], groups = 1> : f32[1, 28, 28, 64]
%unsafe = graph.conv(%x, %infinite) <window = [3, 3], strides = [1, 1], dilations = [1, 1], pads = [1, 1], groups = 1> : f32[1, 56, 56, 64]
%exact = graph.conv(%x, %halves) <window = [3, 3], strides = [1, 1], dilations = [1, 1], pads = [1, 1], groups = 1> : f32[1, 56, 56, 64]
// CHECK: %strided = graph.conv(%x, %w)
// CHECK-NEXT: %unsafe = graph.conv(%x, %infinite)
// CHECK-NEXT: %exact = graph.conv(%x, %halves)
