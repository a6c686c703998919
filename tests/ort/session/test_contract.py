"""What programs rely on, tried on onnxcc and on ONNX Runtime itself."""

import json
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxcc.ort.session import api
from tests.models import assert_same, model, random

W, BIAS = random(4, 4), random(1)
PROTO = model(
    """(float[batch, 4] x, int64[1] row, float[1] bias) => (float[rows, ?] y, float[1, 4] z) {
        product = MatMul(x, w)
        y = Add(product, bias)
        z = Gather(x, row)
    }""",
    w=W,
    bias=BIAS,
)
PROTO.producer_name, PROTO.domain, PROTO.model_version = "maker", "org.example", 7
PROTO.doc_string, PROTO.graph.doc_string = 'a "model"\n', "a graph \u00e9"
PROTO.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
onnx.helper.set_model_props(PROTO, {"character": "a\nb\\", "empty": ""})
MODEL = PROTO.SerializeToString()
X = random(3, 4)
FEEDS = {"x": X, "row": np.int64([1])}
Y, Z = X @ W + BIAS, X[1:2]
CPU = ["CPUExecutionProvider"]


@pytest.fixture(scope="module")
def session(ort):
    return ort.InferenceSession(MODEL, providers=CPU)


def ports(listed):
    return [(port.name, port.type, port.shape) for port in listed]


def test_the_module(ort):
    assert tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 19)
    assert CPU[0] in ort.get_available_providers()
    assert set(ort.get_available_providers()) <= set(ort.get_all_providers())
    assert ort.get_device() in ("CPU", "GPU")
    ort.disable_telemetry_events()
    ort.set_default_logger_severity(2)
    with pytest.raises(RuntimeError):
        ort.set_default_logger_severity(5)
    levels = {name: int(level) for name, level in ort.GraphOptimizationLevel.__members__.items()}
    assert (levels["ORT_DISABLE_ALL"], sorted(levels.values())) == (0, [0, 1, 2, 3, 99])


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_attributes_and_defaults(kind):
    def settings(options):
        values = {name: getattr(options, name) for name in dir(options) if name[0] != "_"}
        return {k: getattr(v, "name", v) for k, v in values.items() if not callable(v)}

    assert settings(getattr(api, kind)()) == settings(getattr(onnxruntime, kind)())


def test_config_entries(ort):
    options, run = ort.SessionOptions(), ort.RunOptions()
    options.add_session_config_entry("a", "1")
    run.add_run_config_entry("a", "2")
    assert (options.get_session_config_entry("a"), run.get_run_config_entry("a")) == ("1", "2")
    for get in (options.get_session_config_entry, run.get_run_config_entry):
        with pytest.raises(RuntimeError):
            get("b")


def test_options_for_other_runtimes_are_accepted(ort):
    options = ort.SessionOptions()
    options.execution_mode, options.inter_op_num_threads = ort.ExecutionMode.ORT_PARALLEL, 2
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level, options.intra_op_num_threads = 4, -1
    providers = [(CPU[0], {"arena_extend_strategy": "kSameAsRequested"})]
    session = ort.InferenceSession(MODEL, sess_options=options, providers=providers, other=1)
    assert session.get_session_options().inter_op_num_threads == 2
    session.disable_fallback()
    session.set_providers(CPU, [{}])
    assert (session.get_providers(), session.get_provider_options()) == (CPU, {CPU[0]: {}})
    assert_same(session.run(None, FEEDS)[0], Y)


@pytest.mark.parametrize("spell", [str, Path])
def test_the_models_path(ort, session, tmp_path, spell):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    assert ort.InferenceSession(spell(path))._model_path == str(path)
    assert session._model_path is None


def test_ports(session):
    x, row = ("x", "tensor(float)", ["batch", 4]), ("row", "tensor(int64)", [1])
    assert ports(session.get_inputs()) == [x, row]
    assert [port.shape for port in session.get_outputs()] == [["rows", 4], [1, 4]]
    assert ports(session.get_overridable_initializers()) == [("bias", "tensor(float)", [1])]


def test_axes_keep_their_declared_names(ort):
    proto = model("(float[a, b, -1, ?, n] x) => (float y) { y = Neg(x) }")
    axes = proto.graph.input[0].type.tensor_type.shape.dim
    axes[0].dim_param, axes[1].dim_param = "?", "None"
    session = ort.InferenceSession(proto.SerializeToString())
    for port in (*session.get_inputs(), *session.get_outputs()):
        assert port.shape == ["?", "None", None, None, "n"]


def test_an_unoptimised_session_settles_only_what_onnx_infers(ort):
    proto = model("""(float[n, 6] x) => (float[n, hidden] y, float[rows, plain] z) {
        zero = Constant<value_ints = [0, 0]>()
        shape = Shape(x)
        same = Max(shape, zero)
        y = Reshape(x, same)
        z = Neg(x)
    }""")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(proto.SerializeToString(), options)
    assert [port.shape for port in session.get_outputs()] == [["n", "hidden"], ["rows", 6]]


def test_metadata(session):
    meta = session.get_modelmeta()
    assert meta.custom_metadata_map == {"character": "a\nb\\", "empty": ""}
    assert (meta.description, meta.graph_description) == ('a "model"\n', "a graph \u00e9")
    assert (meta.domain, meta.graph_name) == ("org.example", "g")
    assert (meta.producer_name, meta.version) == ("maker", 7)


@pytest.mark.parametrize("x", [X.tolist(), np.asfortranarray(X), np.repeat(X, 2, 0)[::2]])
@pytest.mark.parametrize("names", [None, [], ("y", "z")])
def test_feeds(session, names, x):
    y, z = session.run(output_names=names, input_feed={"x": x, "row": [1]})
    assert_same(y, Y)
    assert_same(z, Z)


def test_an_initializer_can_be_fed(session):
    assert_same(session.run(["y"], FEEDS | {"bias": np.float32([2])})[0], X @ W + 2)


@pytest.mark.parametrize(
    ("names", "change"),
    [
        (["q"], {}),
        (None, {"q": X}),
        (None, {"x": X.astype(float)}),
        (None, {"x": X[0]}),
        (None, {"x": X[:, :3]}),
        (None, {"row": np.int64([3])}),
    ],
)
def test_bad_arguments(ort, session, names, change):
    with pytest.raises(ort.InvalidArgument):
        session.run(names, FEEDS | change)
    assert_same(session.run(None, FEEDS)[0], Y)


def test_a_missing_input_comes_first(ort, session):
    with pytest.raises(ValueError, match=r"'row'.* missing") as caught:
        session.run(None, {"x": X, "q": X})
    assert not isinstance(caught.value, ort.InvalidArgument)
    with pytest.raises(TypeError):
        session.run("y", FEEDS)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("(float[1] x) => (float y) { y = Unheard(x) }", "InvalidGraph"),
        ("(float[1] x) => (float y) { y = other.Unheard(x) }", "Fail"),
        ("(float[1] x) => (float y) { y = Relu(q) }", "InvalidArgument"),
        ("(float[2] x, float[3] q) => (float y) { y = Add(x, q) }", "Fail"),
        ("(complex64[2] x) => (float y) { y = Cast<to = 1>(x) }", "InvalidGraph"),
    ],
)
def test_bad_models(ort, text, kind):
    with pytest.raises(getattr(ort, kind)):
        ort.InferenceSession(model(text, domains={"other": 1}).SerializeToString())


def test_what_is_no_model(ort, tmp_path):
    with pytest.raises(ort.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(ort.InvalidProtobuf):
        ort.InferenceSession(MODEL[:100])
    with pytest.raises(TypeError):
        ort.InferenceSession(PROTO)


@pytest.mark.parametrize(("by", "key"), [("name", "batch"), ("denotation", "data_batch")])
def test_a_free_dimension_is_overridden(ort, by, key):
    options = ort.SessionOptions()
    getattr(options, f"add_free_dimension_override_by_{by}")(key, 3)
    options.add_free_dimension_override_by_name("x", 5)
    session = ort.InferenceSession(MODEL, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [3, 4]
    assert_same(session.run(None, FEEDS)[0], Y)
    with pytest.raises(ort.InvalidArgument):
        session.run(None, FEEDS | {"x": X[:2]})


def test_terminate(ort, session):
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(ort.Fail):
        session.run(None, FEEDS, options)
    options.terminate = False
    assert_same(session.run(None, FEEDS, run_options=options)[0], Y)


def test_terminate_stops_an_endless_loop(ort):
    proto = model("""(float[1] x, bool go) => (float[1] y) {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[1] a) => (bool d, float[1] e) {
            d = Identity(c)
            e = Neg(a)
        }>
    }""")
    session, options = ort.InferenceSession(proto.SerializeToString()), ort.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(ort.Fail):
        session.run(None, {"x": BIAS, "go": np.array(True)}, options)


def test_run_async(ort):
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(MODEL, options)
    session.run_async(["z"], FEEDS, lambda *call: calls.put(call), "data")
    (z,), *rest = calls.get(timeout=60)
    assert_same(z, Z)
    assert rest == ["data", ""]
    wrong = FEEDS | {"row": np.int32([1])}
    session.run_async(None, wrong, lambda *call: calls.put(call), None)
    outputs, _, problem = calls.get(timeout=60)
    assert outputs == []
    assert "int32" in problem
    with pytest.raises(ValueError, match="missing"):
        session.run_async(None, {}, print, None)


def test_profiling(ort, session, tmp_path):
    assert session.end_profiling() == ""
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(MODEL, options)
    for _ in range(2):
        session.run(None, FEEDS)
    path = Path(session.end_profiling())
    assert_same(session.run(None, FEEDS)[0], Y)
    assert (session.end_profiling(), session.get_profiling_start_time_ns() > 0) == ("", True)
    del session
    assert list(tmp_path.glob("trace_*.json")) == [path]
    events = json.loads(path.read_text())
    assert all({"cat", "name", "ph", "pid", "tid", "ts", "dur"} <= set(each) for each in events)
    runs = [event for event in events if event["name"] == "model_run"]
    gathers = [event for event in events if event["args"].get("op_name") == "Gather"]
    assert len(runs) == 2
    for run, node in zip(runs, gathers, strict=True):
        assert (node["cat"], node["name"].endswith("_kernel_time")) == ("Node", True)
        assert run["ts"] <= node["ts"] <= run["ts"] + run["dur"] + 1


def test_ort_values(ort, session):
    x = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x)
    assert value.data_ptr() == value.numpy().ctypes.data == x.ctypes.data
    assert (value.shape(), value.data_type(), value.element_type()) == ([3, 4], "tensor(float)", 1)
    assert (value.device_name(), value.tensor_size_in_bytes()) == ("cpu", 48)
    assert (value.is_tensor(), value.has_value(), value.is_tensor_sequence()) == (True, True, False)
    value.update_inplace(-X)
    assert_same(x, -X)
    with pytest.raises(RuntimeError):
        value.update_inplace(X[0])
    assert_same(session.run(["z"], FEEDS | {"x": value})[0], -Z)
    row = ort.OrtValue.ortvalue_from_numpy(FEEDS["row"])
    assert_same(session.run_with_ort_values(["z"], {"x": value, "row": row})[0].numpy(), -Z)
    assert ort.OrtValue.ortvalue_from_shape_and_type([2, 0], np.int8).shape() == [2, 0]


@pytest.mark.parametrize("array", [X, X > 0, X[:0], np.array(7)], ids=range(4))
@pytest.mark.parametrize("export", [lambda array: array, np.ndarray.__dlpack__])
def test_a_value_from_dlpack_shares_memory(ort, array, export):
    source = array.copy()
    address, value = source.ctypes.data, ort.OrtValue.from_dlpack(export(source))
    del source
    assert not array.size or value.data_ptr() == address
    assert_same(value.numpy(), array)


def test_what_dlpack_cannot_share(ort):
    with pytest.raises(RuntimeError, match="contiguous"):
        ort.OrtValue.from_dlpack(X.T)
    with pytest.raises(TypeError):
        ort.OrtValue.from_dlpack([1])


@pytest.mark.parametrize(
    ("arguments", "facts"),
    [(("cpu", 0), [0, 0, 0]), (("cuda", 1), [1, 1, 0x10DE]), (("gpu", 2, 0x10DE), [1, 2, 0x10DE])],
)
def test_devices(ort, arguments, facts):
    device = ort.OrtDevice.make(*arguments)
    assert [device.device_type(), device.device_id(), device.device_vendor_id()] == facts


def test_the_settings_of_a_shared_allocator(ort):
    kinds = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
    memory = ort.OrtMemoryInfo("Cpu", kinds[0], 0, kinds[1])
    assert (memory.name, memory.device_id, *map(int, kinds)) == ("Cpu", 0, 1, 0)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg(0, -1, -1, -1))


def test_a_binding_is_constructed(ort, session):
    binding, y = (
        ort.IOBinding(session),
        session.create_ortvalue_from_shape_and_type([3, 4], 1, "cpu"),
    )
    for name, value in FEEDS.items():
        binding.bind_ortvalue_input(name, ort.OrtValue.from_dlpack(value))
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    assert_same(y.numpy(), Y)


def bound(session):
    binding = session.io_binding()
    for name, value in FEEDS.items():
        binding.bind_cpu_input(name, value)
    return binding


def test_outputs_come_in_the_order_of_binding(session):
    binding = bound(session)
    binding.bind_output("z")
    binding.bind_output("y", "cpu")
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    assert [value.shape() for value in binding.get_outputs()] == [[1, 4], [3, 4]]
    for got, expected in zip(binding.copy_outputs_to_cpu(), (Z, Y), strict=True):
        assert_same(got, expected)
    binding.clear_binding_outputs()
    assert binding.get_outputs() == []


@pytest.mark.parametrize("element_type", [np.float32, onnx.TensorProto.FLOAT])
def test_bound_memory_is_used_in_place(ort, session, element_type):
    x, y, z = np.zeros_like(X), np.zeros_like(Y), np.zeros_like(Z)
    binding = bound(session)
    binding.bind_input("x", "cpu", 0, element_type, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, element_type, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("z", ort.OrtValue.ortvalue_from_numpy(z))
    x[...] = X
    session.run_with_iobinding(binding)
    assert_same(y, Y)
    assert_same(z, Z)
    assert [each.data_ptr() for each in binding.get_outputs()] == [y.ctypes.data, z.ctypes.data]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda binding, _: binding.clear_binding_outputs(),
        lambda binding, _: binding.clear_binding_inputs(),
        lambda binding, _: binding.bind_output("q"),
        lambda binding, _: binding.bind_cpu_input("q", X),
        lambda binding, _: binding.bind_cpu_input("x", X.astype(float)),
        lambda binding, value: binding.bind_ortvalue_output("y", value(random(2, 4))),
        lambda binding, value: binding.bind_ortvalue_output("y", value(Y.astype(float))),
    ],
)
def test_a_bad_binding_is_a_runtime_error(ort, session, misuse):
    binding = bound(session)
    binding.bind_output("y")

    def attempt():
        misuse(binding, ort.OrtValue.ortvalue_from_numpy)
        session.run_with_iobinding(binding)

    with pytest.raises(RuntimeError):
        attempt()


def test_the_optimized_model_is_saved(ort, tmp_path):
    proto = model(
        """(float[n, 4] x) => (float[n, 4] y) {
            turned = Transpose(w)
            y = MatMul(x, turned)
        }""",
        w=W,
    )
    options = ort.SessionOptions()
    options.optimized_model_filepath = path = str(tmp_path / "optimized.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    ort.InferenceSession(proto.SerializeToString(), options)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["MatMul"]
    assert_same(ort.InferenceSession(path).run(None, {"x": X})[0], X @ W.T)
