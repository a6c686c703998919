// RUN: onnxcc opt %s -p sink-transposes,canonicalize | filecheck %s

%x = graph.input <port = "x", axes = ["", "", ""]> : f32[a, b, c]
// CHECK: %x = graph.input

// A transpose meets its inverse, and the ops between them keep their names.
%first = graph.transpose(%x) <perm = [2, 0, 1]> : f32[c, a, b]
%size = graph.elementwise abs(%first) : f32[c, a, b]
%shares = graph.softmax(%size) <axes = [0]> : f32[c, a, b]
%last = graph.transpose(%shares) <perm = [1, 2, 0]> : f32[a, b, c]
graph.output(%last) <port = "last", axes = ["", "", ""]>
// CHECK-NEXT: %size = graph.elementwise abs(%x) : f32[a, b, c]
// CHECK-NEXT: = graph.softmax(%size) <axes = [2]> : f32[a, b, c]
// CHECK-NEXT: graph.output

// Near miss: a reshape reads the elements in their order.
%turned = graph.transpose(%x) <perm = [2, 0, 1]> : f32[c, a, b]
%flat = graph.reshape(%turned) : f32[a*b*c]
// CHECK-NEXT: %turned = graph.transpose(%x)
// CHECK-NEXT: %flat = graph.reshape(%turned)

// An image's pixels become tokens, and the two transposes around the reshape cancel.
%planes = graph.transpose(%x) <perm = [2, 0, 1]> : f32[c, a, b]
%rows = graph.reshape(%planes) : f32[c, a*b]
%tokens = graph.transpose(%rows) <perm = [1, 0]> : f32[a*b, c]
graph.output(%tokens) <port = "tokens", axes = ["", ""]>
// CHECK: %tokens = graph.reshape(%x) : f32[a*b, c]

// Near miss: these pixels come column by column.
%mirrored = graph.transpose(%x) <perm = [2, 1, 0]> : f32[c, b, a]
%columns = graph.reshape(%mirrored) : f32[c, a*b]
%others = graph.transpose(%columns) <perm = [1, 0]> : f32[a*b, c]
graph.output(%others) <port = "others", axes = ["", ""]>
// CHECK: %others = graph.transpose(%columns)
