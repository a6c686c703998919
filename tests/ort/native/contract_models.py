"""The models that contract.cpp opens."""

import numpy as np
import onnx

from tests.models import model

ML = {"ai.onnx.ml": 3}
WEIGHTS = np.array([[1, 2], [3, 4]], np.float32)
CAST_TYPES = [
    *("uint8", "int8", "uint16", "int16", "int32", "int64", "bool", "float16", "double"),
    *("uint32", "uint64", "bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2"),
    *("float8e5m2fnuz", "uint4", "int4"),
]


def layer(weights=WEIGHTS):
    text = "(float[n, 2] x) => (float[n, 2] y, float[n, 2] z) { y = MatMul(x, w) z = Neg(x) }"
    proto = model(text, w=weights)
    proto.producer_name, proto.domain, proto.model_version = "maker", "example", 7
    proto.doc_string, proto.graph.doc_string = "a model", "a graph"
    onnx.helper.set_model_props(proto, {"labels": "één, twee"})
    return proto


def save_external(proto, path):
    location = path.with_suffix(".data")
    location.unlink(missing_ok=True)
    onnx.save(proto, path, save_as_external_data=True, location=location.name, size_threshold=0)


def types():
    """Each input goes to float64 and back, which shows how its elements were read and written."""
    inputs = ", ".join(f"{name}[4] {name}_in" for name in CAST_TYPES)
    outputs = ", ".join(f"double[4] {name}_wide, {name}[4] {name}_out" for name in CAST_TYPES)
    nodes = " ".join(
        f"{name}_wide = Cast<to = 11>({name}_in) "
        f"{name}_out = Cast<to = {getattr(onnx.TensorProto, name.upper())}>({name}_wide)"
        for name in CAST_TYPES
    )
    return model(f"({inputs}) => ({outputs}) {{ {nodes} }}")


CONTAINERS = """(
    string[k] words, seq(float[m]) items, map(string, float[]) features, float[n, 2] scores,
    optional(float[1]) maybe
) => (
    int64[k] codes, string[j] doubled, seq(float[]) longer, float[1, 3] vector,
    seq(map(string, float[])) by_label, seq(map(int64, float[])) by_number, bool has,
    optional(float[1]) same
) {
    codes = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [1, 2]>(words)
    doubled = Concat<axis = 0>(words, words)
    first = SequenceAt(items, zero)
    longer = SequenceInsert(items, first)
    vector = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b", "c"]>(features)
    by_label = ai.onnx.ml.ZipMap<classlabels_strings = ["yes", "no"]>(scores)
    by_number = ai.onnx.ml.ZipMap<classlabels_int64s = [5, -1]>(scores)
    has = OptionalHasElement(maybe)
    same = Identity(maybe)
}"""
JOINING = """(string[k] words, map(string, float[]) features)
    => (string[k] joined, seq(map(string, float[])) by_label) {
    joined = StringConcat(words, words)
    vector = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "c"]>(features)
    by_label = ai.onnx.ml.ZipMap<classlabels_strings = ["yes", "no"]>(vector)
}"""
COUNTING = """(int64 steps) => (float[64, 64] total) {
    total = Loop(steps, "", zeros) <
        body = b (int64 i, bool go, float[64, 64] sum) => (bool on, float[64, 64] next) {
            on = Identity(go)
            same = MatMul(sum, identity)
            next = Add(same, one)
        }
    >
}"""
SHIFTING = "(float[n, 2] x, float[2] shift) => (float[n, 2] y) { y = Add(x, shift) }"
SUMMING = "(float[] x) => (float[] y) { y = ReduceSum(x, last) }"


def write_all(folder):
    square = {"zeros": np.zeros((64, 64), np.float32), "identity": np.eye(64, dtype=np.float32)}
    models = {
        "layer": layer(),
        "types": types(),
        "containers": model(CONTAINERS, domains=ML, zero=np.int64(0)),
        "joining": model(JOINING, domains=ML),
        "counting": model(COUNTING, one=np.float32(1), **square),
        "shifting": model(SHIFTING, shift=np.ones(2, np.float32)),
        "summing": model(SUMMING, last=np.array([-1])),
        "unknown": model("(float[2] x) => (float[2] y) { y = x.Nothing(x) }", domains={"x": 1}),
    }
    for name, proto in models.items():
        onnx.save(proto, folder / f"{name}.onnx")
    save_external(layer(2 * WEIGHTS), folder / "external.onnx")
    (folder / "text.onnx").write_text("This is no model.")
