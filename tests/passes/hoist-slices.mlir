// RUN: onnxcc opt %s -p hoist-slices | filecheck %s

%x = graph.input <port = "x", axes = ["n", ""]> : f32[n, 8]
%w = graph.input <port = "w", axes = ["", ""]> : f32[8, 8]

// The sum is read twice, both times for its last row only.
%product = graph.matmul(%x, %w) : f32[n, 8]
%sum = graph.elementwise add(%product, %x) : f32[n, 8]
%soft = graph.softmax(%sum) <axes = [1]> : f32[n, 8]
%both = graph.elementwise mul(%soft, %sum) : f32[n, 8]
graph.check <condition = le(1, n), message = "no rows", values = []>
%last = graph.slice(%both) <starts = [n - 1, 0], steps = [1, 1]> : f32[1, 8]
graph.output(%last) <port = "last", axes = ["", ""]>
// CHECK: graph.check
// CHECK-NEXT: [[ROW:%[0-9]+]] = graph.slice(%x) <starts = [n - 1, 0], steps = [1, 1]> : f32[1, 8]
// CHECK-NEXT: %product = graph.matmul([[ROW]], %w) : f32[1, 8]
// CHECK: %soft = graph.softmax(%sum) <axes = [1]> : f32[1, 8]
// CHECK: graph.output(%both)

// A gather of one constant row is a slice, with its check.
%zero = graph.constant <value = [0]> : i64[]
%pooled = graph.matmul(%x, %w) : f32[n, 8]
%first = graph.gather(%pooled, %zero) <axis = 0> : f32[8]
graph.output(%first) <port = "first", axes = [""]>
// CHECK: graph.check {{.*}} is out of range
// CHECK: %pooled = graph.matmul({{.*}}, %w) : f32[1, 8]

// Near miss: a softmax along the axis needs all of it.
%columns = graph.softmax(%w) <axes = [0]> : f32[8, 8]
%top = graph.slice(%columns) <starts = [0, 0], steps = [1, 1]> : f32[1, 8]
graph.output(%top) <port = "top", axes = ["", ""]>
// CHECK: %top = graph.slice(%columns)

// Near miss: two slices take different rows.
%square = graph.matmul(%w, %w) : f32[8, 8]
%one = graph.slice(%square) <starts = [1, 0], steps = [1, 1]> : f32[1, 8]
%two = graph.slice(%square) <starts = [2, 0], steps = [1, 1]> : f32[1, 8]
%added = graph.elementwise add(%one, %two) : f32[1, 8]
graph.output(%added) <port = "added", axes = ["", ""]>
// CHECK: %square = graph.matmul(%w, %w) : f32[8, 8]

// Near miss: most rows are kept.
%nearly = graph.matmul(%w, %w) : f32[8, 8]
%rest = graph.slice(%nearly) <starts = [1, 0], steps = [1, 1]> : f32[7, 8]
graph.output(%rest) <port = "rest", axes = ["", ""]>
// CHECK: %rest = graph.slice(%nearly)
