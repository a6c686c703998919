// RUN: onnxcc opt %s -p partition,approximate-winograd --target avx2 | filecheck %s

%x = graph.input <port = "x", axes = ["", "", "", ""]> : f32[1, 56, 56, 64]
%w = graph.constant <value = splat 0.5> : f32[576, 64]

%y = graph.conv(%x, %w) <window = [3, 3], strides = [1, 1], dilations = [1, 1], pads = [1, 1], groups = 1> : f32[1, 56, 56, 64]
// CHECK: <tile = 4, pads = [1, 1]> : f32[1, 14, 14, 36, 64]
// CHECK: graph.matmul({{.*}}) : f32[36, 196, 64]
// CHECK: %y = {{.*}} <tile = 4> : f32[1, 56, 56, 64]
