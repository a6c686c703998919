// RUN: onnxcc opt %s -p partition,direct-convolutions --target avx2 | filecheck %s

%x = graph.input <port = "x", axes = ["", "", "", ""]> : f32[1, 32, 32, 32]
%few = graph.constant <value = splat 0.5> : f32[288, 3]
%many = graph.constant <value = splat 0.5> : f32[288, 32]

%y = graph.conv(%x, %few) <window = [3, 3], strides = [1, 1], dilations = [1, 1], pads = [1, 1], groups = 1> : f32[1, 32, 32, 3]
// CHECK: %y = graph.conv(%x, %few) <{{.*}}direct = 1

// Near miss: these filters fill a GEMM's vectors.
%wide = graph.conv(%x, %many) <window = [3, 3], strides = [1, 1], dilations = [1, 1], pads = [1, 1], groups = 1> : f32[1, 32, 32, 32]
// CHECK-NEXT: %wide = graph.conv(%x, %many) {{.*}} groups = 1>
