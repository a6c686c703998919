"""What `test_launchers.py` checks, in a process whose driver and CuPy are the stand-ins."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import cupy
import numpy as np
import pytest
from harness import USES_CUPY, count, counting, logging, main

import onnxcc

WEIGHTS = np.load("weights.npy")
UPLOAD, DOWNLOAD = "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2"


def feeds_of(n=3, seed=0):
    random = np.random.default_rng(seed)
    x = random.standard_normal((n, len(WEIGHTS)), np.float32)
    return {"x": x, "rows": random.integers(0, n, 2), "count": np.array([seed % 3 + 1])}


def check(outputs, feeds):
    y = np.maximum(feeds["x"] @ WEIGHTS, 0) @ WEIGHTS
    expected = {"picked": y[feeds["rows"]], "tiled": np.tile(y, (feeds["count"][0], 1))}
    expected["sizes"] = np.array(y.shape)
    assert outputs.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(np.asarray(outputs[name]), array, 1e-4, 1e-4, strict=True)


def load(**options):
    return onnxcc.load("model.so", threads=1, **options)


def run_and_check(model, n=3, seed=0):
    check(model.run(feeds_of(n, seed)), feeds_of(n, seed))


class OnCard:
    """An array whose upload is still queued on a stream."""

    def __init__(self, array, stream=0, offset=0):
        self.array, self.stream = array, stream
        self.memory = cupy.cuda.alloc(array.nbytes + offset)
        self.address = self.memory.ptr + offset
        cupy.call(UPLOAD, self.address, array.ctypes.data, array.nbytes, stream)


class WithInterface(OnCard):
    strides = None

    @property
    def __cuda_array_interface__(self):
        fields = {"data": (self.address, False), "strides": self.strides}
        return self.array.__array_interface__ | fields | {"stream": self.stream or 1}


def tensor_words(capsule, name=b"dltensor"):
    """The data's address and the device, which start the DLTensor in a capsule."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    return (ctypes.c_uint64 * 2).from_address(start + 32 * name.endswith(b"versioned"))


class WithDLPack(OnCard):
    device_id = 0

    def __dlpack_device__(self):
        return 2, self.device_id

    def __dlpack__(self, *, stream, max_version=None):
        event = cupy.cuda.Event(disable_timing=True)
        cupy.call("cuEventRecord", event.ptr, self.stream)
        cupy.call("cuStreamWaitEvent", stream, event.ptr, 0)
        is_versioned = max_version and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
        capsule = self.array.__dlpack__(**{"max_version": max_version} if is_versioned else {})
        words = tensor_words(capsule, b"dltensor_versioned" if is_versioned else b"dltensor")
        words[:] = self.address, 2 | self.device_id << 32
        return capsule


class WithOldDLPack(WithDLPack):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream=stream)


def the_launcher_is_the_one_asked_for():
    with mock.patch.object(cupy.cuda, "alloc", wraps=cupy.cuda.alloc) as alloc:
        model = load()
    assert alloc.called == USES_CUPY
    assert (model.device, model.simulated) == ("cuda", False)


def sizes_may_grow_and_shrink():
    model = load()
    with counting("refusals") as counts:
        for seed, n in enumerate((1, 5, 2, 40, 5, 5, 5, 41)):
            run_and_check(model, n, seed)
    assert counts == {"refusals": 0}
    assert cupy.driver.stand_in_context_depth() == 0


def known_sizes_replay_a_graph():
    model, names = load(), ("cuGraphCreate", "cuGraphLaunch", "launches")
    with counting(*names) as first:
        run_and_check(model, 4)
    assert first["launches"] > 2 and not first["cuGraphLaunch"]
    for n in (4, 4, 3, 3):
        run_and_check(model, n)
    with counting(*names, "cuMemAlloc_v2", DOWNLOAD) as later:
        for seed, n in enumerate((4, 3, 4)):
            run_and_check(model, n, 3 * seed)
    assert list(later.values()) == [0, 3, 0, 0, 3 * 2]  # a download for each result of the GPU


def without_graphs_every_run_launches():
    model = load()
    with mock.patch.dict(os.environ, STAND_IN_NO_GRAPHS="1"), counting("cuGraphLaunch") as counts:
        for _ in range(4):
            run_and_check(model)
    assert counts == {"cuGraphLaunch": 0}


def weights_are_uploaded_once_a_device():
    with counting("uploaded bytes") as counts:
        models = [load(), load(), load(device_id=1), load(device_id=1)]
        for model in models * 2:
            run_and_check(model)
    with counting("uploaded bytes") as once:
        models.clear()
        del model
        load()
    assert once["uploaded bytes"] >= WEIGHTS.nbytes
    assert counts["uploaded bytes"] // once["uploaded bytes"] == 2


def a_failed_check_leaves_the_model_usable():
    model, feeds = load(), feeds_of()
    for row in (3, 77, -9):  # launched, built into a graph and replayed
        with pytest.raises(onnxcc.RunError, match=rf"Gather.* {row} "):
            model.run(feeds | {"rows": np.array([0, row])})
        run_and_check(model)


def threads_run_at_once():
    model = load()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: run_and_check(model, 1 + seed % 2, seed), range(16)))


def inputs_wait_for_their_streams():
    model = load()
    run_and_check(model)
    for seed, kind in enumerate((WithInterface, WithDLPack, WithOldDLPack) * 2):
        stream = cupy.cuda.Stream(non_blocking=True).ptr if seed < 3 else 0
        feeds = feeds_of(seed=seed)
        check(model.run(feeds | {"x": kind(feeds["x"], stream)}), feeds)


def a_run_waits_for_the_stream_it_is_given():
    model, feeds, stream = load(), feeds_of(seed=9), cupy.cuda.Stream(non_blocking=True).ptr
    x = WithInterface(feeds["x"], stream)
    x.stream = 0
    check(model.run(feeds | {"x": x}, stream=stream), feeds)


def inputs_may_be_misaligned_or_read_by_the_host():
    feeds = feeds_of(seed=2)
    given = {name: WithInterface(array, offset=array.itemsize) for name, array in feeds.items()}
    check(load().run(given), feeds)


def unfit_inputs_are_refused():
    model, feeds = load(), feeds_of()
    strided, elsewhere = WithInterface(feeds["x"]), WithDLPack(feeds["x"])
    strided.strides, elsewhere.device_id = (4, 12), 1
    cases = {
        "not contiguous": strided,
        "row-major": WithDLPack(np.asfortranarray(feeds["x"])),
        "on GPU 1, but the model is on GPU 0": elsewhere,
        "must be float32, but is int32": WithDLPack(feeds["x"].astype(np.int32)),
    }
    for message, x in cases.items():
        with pytest.raises(onnxcc.InputError, match=message):
            model.run(feeds | {"x": x})
    with pytest.raises(onnxcc.InputError, match="runs on a simulated one"):
        onnxcc.load("twin.so").run(feeds | {"x": strided})
    cupy.call("cuStreamSynchronize", 0)


def outputs_stay_on_the_device():
    model, feeds = load(device_id=1), feeds_of()
    outputs = model.run(feeds, on_device=True)
    del model
    check(outputs, feeds)
    picked = outputs["picked"]
    interface = picked.__cuda_array_interface__
    assert (interface["shape"], interface["typestr"]) == ((2, len(WEIGHTS)), "<f4")
    copy = np.empty(interface["shape"], np.float32)
    cupy.call(DOWNLOAD, copy.ctypes.data, interface["data"][0], copy.nbytes, 0)
    cupy.call("cuStreamSynchronize", 0)
    check(outputs | {"picked": copy}, feeds)

    capsule = picked.__dlpack__(stream=1, max_version=(1, 0))
    words = tensor_words(capsule)
    assert picked.__dlpack_device__() == (2, 1)
    assert words[:] == [interface["data"][0], 2 | 1 << 32]
    words[:] = copy.ctypes.data, 1  # so that NumPy can check the type and the shape
    consumed = np.from_dlpack(mock.Mock(__dlpack__=lambda **_: capsule))
    np.testing.assert_array_equal(consumed, copy, strict=True)


def outputs_on_the_device_reuse_memory_and_graphs():
    model, feeds = load(), feeds_of()
    for _ in range(6):
        outputs = model.run(feeds, on_device=True)
    with counting("cuMemAlloc_v2", "launches") as counts:
        for _ in range(4):
            outputs = model.run(feeds, on_device=True)
    assert list(counts.values()) == [0, 0]
    check(outputs, feeds)


def a_freed_output_is_not_overwritten_under_its_reader():
    model, feeds = load(), feeds_of()
    outputs = model.run(feeds, on_device="picked")
    address, copy = outputs["picked"].__cuda_array_interface__["data"][0], np.empty((2, 64), "f")
    cupy.call(DOWNLOAD, copy.ctypes.data, address, copy.nbytes, 0)
    outputs["picked"] = copy
    again = model.run(feeds_of(seed=3), on_device="picked")["picked"]
    assert again.__cuda_array_interface__["data"][0] == address
    cupy.call("cuStreamSynchronize", 0)
    check(outputs, feeds)


def everything_is_freed():
    cupy.free_all_blocks()
    with counting("allocations", "cuGraphInstantiateWithFlags", "cuGraphExecDestroy") as counts:
        model = load()
        kept = [model.run(feeds_of(n), on_device=n == 2) for n in (1, 1, 1, 2, 9, 9, 9)]
        capsule = kept[3]["tiled"].__dlpack__()
        del model, kept
        assert count("allocations") > counts["allocations"]
        del capsule
        cupy.free_all_blocks()
    assert counts["allocations"] == 0
    assert counts["cuGraphInstantiateWithFlags"] == counts["cuGraphExecDestroy"] > 0


def a_full_device_is_an_error_that_passes():
    model = load()
    limit = mock.patch.dict(os.environ, STAND_IN_LARGEST_ALLOCATION="20000")
    with limit, pytest.raises(onnxcc.RunError, match=r"cannot allocate \d+ bytes on the GPU"):
        model.run(feeds_of(100))
    run_and_check(model)


def an_unfit_device_is_named():
    for device_id, message in (
        (2, "GPU 2 is sm_75, and sm_80"),
        (6, "no GPU 6: the driver finds 6"),
    ):
        with pytest.raises(onnxcc.LoadError, match=message):
            load(device_id=device_id)


def an_exception_in_cupy_passes_through():
    for error, raised in ((KeyboardInterrupt, KeyboardInterrupt), (OSError, onnxcc.RunError)):
        model = load()  # a second run would replay a graph
        broken = mock.patch.object(cupy.RawKernel, "__call__", side_effect=error)
        with broken, pytest.raises(raised) if USES_CUPY else nullcontext():
            run_and_check(model)
        run_and_check(model)


def a_session_uses_the_device_it_is_given():
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    with (
        pytest.warns(UserWarning, match="sm_75"),
        mock.patch("onnxcc.ort.session.inference.Variants"),
    ):
        session = onnxcc.InferenceSession("model.onnx", None, providers, [{"device_id": 2}, {}])
    assert session.get_providers() == providers[1:]
    session = onnxcc.InferenceSession("model.onnx", None, providers, [{"device_id": "1"}, {}])
    assert session.get_providers() == providers
    feeds, names = feeds_of(), [port.name for port in session.get_outputs()]
    with cupy.cuda.Device(1):
        x = WithDLPack(feeds["x"])
        x.device_id = 1
        check(dict(zip(names, session.run(None, feeds | {"x": x}), strict=True)), feeds)


def session_with(**settings):
    return onnxcc.InferenceSession("model.so", providers=[("CUDAExecutionProvider", settings)])


def by_name(session, outputs):
    return dict(zip([port.name for port in session.get_outputs()], outputs, strict=True))


def bound_to_late_input(session, feeds, stream):
    """The input `x` is bound by its address, and its upload is still queued on `stream`."""
    x, binding = OnCard(feeds["x"], stream), session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, feeds["x"].shape, x.address)
    for name in ("rows", "count"):
        binding.bind_cpu_input(name, feeds[name])
    for port in session.get_outputs():
        binding.bind_output(port.name)
    return x, binding


def synchronize_inputs_waits_for_every_stream():
    session, feeds = session_with(), feeds_of(seed=11)
    _x, binding = bound_to_late_input(session, feeds, cupy.cuda.Stream(non_blocking=True).ptr)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    check(by_name(session, binding.copy_outputs_to_cpu()), feeds)
    assert cupy.driver.stand_in_context_depth() == 0


def a_run_follows_the_user_compute_stream():
    stream = cupy.cuda.Stream(non_blocking=True).ptr
    session = session_with(user_compute_stream=str(stream))
    for seed in range(12, 16):
        _x, binding = bound_to_late_input(session, feeds := feeds_of(seed=seed), stream)
        session.run_with_iobinding(binding)
        check(by_name(session, binding.copy_outputs_to_cpu()), feeds)


def an_input_on_the_host_may_still_be_written_by_the_user_compute_stream():
    stream, feeds = cupy.cuda.Stream(non_blocking=True).ptr, feeds_of(seed=17)
    session, x = session_with(user_compute_stream=stream), np.zeros_like(feeds["x"])
    source = OnCard(feeds["x"], stream)
    cupy.call(DOWNLOAD, x.ctypes.data, source.address, x.nbytes, stream)
    check(by_name(session, session.run(None, feeds | {"x": x})), feeds)


def enable_cuda_graph_decides_whether_graphs_are_built():
    for setting, builds in (("0", False), ("1", True)):
        session = session_with(enable_cuda_graph=setting)
        with counting("cuGraphCreate") as counts:
            for _ in range(4):
                check(by_name(session, session.run(None, feeds_of())), feeds_of())
        assert bool(counts["cuGraphCreate"]) == builds


def the_stand_ins_refuse_what_cuda_does():
    assert cupy.driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), 1) == 201
    with open("model.ptx") as file:
        name = file.read().partition(".entry ")[2].partition("(")[0]
    kernel = cupy.RawModule(path="model.ptx").get_function(name)
    with pytest.raises(TypeError, match="no NumPy type"):
        kernel((1,), (32,), (0,))
    total = cupy.driver.stand_in_parameter_count(ctypes.c_void_p(kernel._function))
    with pytest.raises(RuntimeError, match=r"error 1$"):
        kernel((1,), (32,), (np.int64(0),) * total, shared_mem=(48 << 10) + 1)


def every_kernel_may_use_all_shared_memory():
    with counting("launches", "launches with the opt-in") as counts:
        run_and_check(load())
    assert counts["launches"] == counts["launches with the opt-in"] > 0


def each_gpu_takes_the_newest_image_that_it_runs():
    for device_id, image in ((0, "sm_90a"), (3, "sm_80"), (4, "sm_80")):
        with counting("refusals", "cuLaunchKernelEx", "cuGraphAddDependencies_v2") as counts:
            model = load(device_id=device_id)
            for _ in range(3):
                run_and_check(model)
        assert count(f"loads of {image} on GPU {device_id}")
        overlaps = image == "sm_90a"
        assert [bool(n) for n in counts.values()] == [False, overlaps and not USES_CUPY, overlaps]


def a_library_without_an_image_for_the_gpu_says_so():
    with pytest.raises(onnxcc.LoadError, match="for sm_90a, but GPU 4 is sm_120: add sm_80"):
        onnxcc.load("hopper.so", device_id=4)


def an_image_that_the_driver_refuses_gives_way():
    with mock.patch.dict(os.environ, STAND_IN_REFUSED_IMAGE="sm_90a"), logging() as lines:
        run_and_check(load(device_id=5))
    assert len(lines) == 1 and "GPU 5 takes the image sm_80 in place of sm_90a" in lines[0]


def one_graph_serves_other_sizes():
    model = load()
    for _ in range(2):
        run_and_check(model, 16)
    with counting("cuGraphCreate", "launches", "cuGraphLaunch") as counts:
        for n in range(9, 16):
            run_and_check(model, n)
    assert list(counts.values()) == [0, 0, 7]
    with counting("updates") as same:
        run_and_check(model, 15)
    assert same == {"updates": 0}


def graphs_that_cannot_be_updated_are_given_up():
    model = load()
    with mock.patch.dict(os.environ, STAND_IN_NO_UPDATES="1"), counting("cuGraphCreate") as counts:
        for n in range(16, 8, -1):
            run_and_check(model, n)
    assert counts == {"cuGraphCreate": 4}


if __name__ == "__main__":
    main(globals())
