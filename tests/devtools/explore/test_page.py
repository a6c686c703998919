"""Uses the page in Chromium."""

import itertools
import re

import numpy as np
import onnx
import pytest

from tests.models import model, random

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=\"document.title='taken'\"><!-- ${x} `"


def layers():
    return model(
        """(float[n, 2, 8] x) => (float[n, 16] y) {
            flat = Flatten(x)  product = MatMul(flat, w)  active = Relu(product)
            y = Gemm(active, w)
        }""",
        w=random(16, 16),
    )


def named_layers():
    """Three equal layers that share a kernel, and then a softmax, named as PyTorch names them."""
    proto = model(
        """(float[n, 16] x) => (float[n, 16] y) {
            a = MatMul(x, u)  b = Relu(a)  c = MatMul(b, v)  d = Relu(c)
            e = MatMul(d, w)  f = Relu(e)  skip = Add(f, b)  y = Softmax(skip)
        }""",
        **{name: random(16, 16, seed=seed) for seed, name in enumerate("uvw")},
    )
    renamed = {}
    for number, node in enumerate(proto.graph.node):
        node.name = f"/encoder/layer.{number // 2}/{node.op_type}"
        renamed[node.output[0]] = "y" if node.output[0] == "y" else f"{node.name}_output_0"
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[0] = renamed[node.output[0]]
    return proto


def timed(report, seconds):
    """Gives the steps times that the machine's load cannot change."""
    for cost in report["profile"]["costs"]:
        cost["seconds"] = seconds[cost["step"]]
    return report


@pytest.fixture
def texts(browser):
    script = "return [...document.querySelectorAll(arguments[0])].map((x) => x.innerText.trim())"
    return lambda selector: browser.execute_script(script, selector)


def test_the_peak_of_memory_has_its_kernel_and_tensors_that_add_up(show, gathered, texts, tmp_path):
    np.savez(tmp_path / "x.npz", x=random(100, 16))
    find = show(gathered(named_layers(), [tmp_path / "x.npz"]))
    assert find(".peak").text.startswith("Peak 19.2 kB on the CPU, at step 3: kernel")
    assert texts("#memory tr") == [
        "/encoder/layer.0/Relu_output_0 f32[100, 16]\t6,400 B",
        "/encoder/layer.1/Relu_output_0 f32[100, 16]\t6,400 B",
        "/encoder/layer.2/MatMul_output_0 f32[100, 16]\t6,400 B",
        "Total\t19,200 B",
    ]
    left_out = r"without weights \([\d.]+ kB\), inputs \(6.4 kB\), outputs \(6.4 kB\)"
    assert re.match(left_out, find("#left-out").text)
    assert texts("#notices > *") == ["Inputs: x [100, 16]"]
    find(".peak button").click()
    assert find("#summary small").text.startswith("step 3 ")
    find("#memory td button").click()
    assert find("#nodes .found .name").text == "/encoder/layer.0/Relu"
    find("#memory .chart").click()
    assert find("#summary small").text.startswith("step 2 ")


def test_made_up_inputs_are_disclosed(show, gathered, texts):
    proto = model("(float[n, 4] x, float[4] b) => (float[n, 4] y) { y = Add(x, b) }")
    find = show(gathered(proto, ["b=[1,2,3,4]"]))
    assert find("#given").text == "Inputs: b [4]"
    assert find("#made-up").text.startswith("Made-up inputs: x [1, 4]. The times and sizes")
    assert texts("#made-up code") == ["onnxcc explore model.onnx inputs.npz", "--shape"]


def test_search_finds_a_name_in_any_spelling(show, gathered, texts):
    proto = named_layers()
    proto.graph.node[0].name = "Größe (a+b)*[c]\\d$"
    find = show(gathered(proto))
    for query, name in [
        ("/encoder/layer.1/Relu", "/encoder/layer.1/Relu"),
        ("encoder.layer.1.relu", "/encoder/layer.1/Relu"),
        ("%encoder.layer.1.Relu_output_0$1", "/encoder/layer.1/Relu_output_0"),
        ("LAYER.2/MATMUL", "/encoder/layer.2/MatMul"),
        ("Softmax '/encoder/layer.3/Softmax'", "/encoder/layer.3/Softmax"),
        (")*[", proto.graph.node[0].name),
        ("größe \\d$", proto.graph.node[0].name),
        ("kernel0_", "kernel0_matmul"),
        (".*", None),
        ("layer.9", None),
    ]:
        find("#search").clear()
        find("#search").send_keys(query)
        assert next(iter(texts("#matches span")), None) == name, query


def test_it_opens_on_the_slowest_kernel_and_each_share_says_of_what(show, gathered, texts):
    find = show(timed(gathered(named_layers()), {1: 2e-4, 2: 3e-4, 3: 1e-4, 4: 4e-4}))
    assert texts("#slowest b")[0] == "kernel0_matmul" == find("#slowest .related b").text
    assert texts("#slowest span") == ["500 µs · 50.0%", "400 µs · 40.0%", "100 µs · 10.0%"]
    assert find("#summary small").text.startswith("step 2 · kernel0_matmul")
    assert texts("#summary dt")[:2] == ["This step", "Its kernel, in 2 steps"]
    assert texts("#summary dd")[:2] == ["300 µs · 30.0%", "500 µs · 50.0%"]


def test_a_repacking_step_and_its_buffer_say_what_they_are(show, gathered, texts):
    proto = model(
        """(float[1, 3, 32, 32] x, float[256, 64] a, float[64, 256] b)
        => (float[1, 32, 16, 16] y, float[256, 256] z) {
            y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)  z = MatMul(a, b)
        }""",
        w=random(32, 3, 3, 3),
    )
    show(gathered(proto))
    labels = [row.split(" · ")[0] for row in texts("#slowest small")]
    assert labels.count("MatMul") == labels.count("Repack for MatMul") == labels.count("Conv") == 1
    assert any("temporary: b, repacked for MatMul 'z'" in row for row in texts("#memory tr"))


@pytest.mark.parametrize(
    "operations, moved, verdict",
    [
        (5e7, 1e6, "It reaches 50.0% of the compute limit."),
        (1e7, 8e6, "It reaches 80.0% of the memory limit."),
        (1e7, 2.9e7, "2.90 times as fast as main memory does, so some comes from the caches"),
        (2e8, 1e6, "2.00 times as fast as the float32 product that set the compute limit"),
    ],
)
def test_a_step_beyond_a_limit_says_why(show, gathered, operations, moved, verdict):
    report = gathered(model("(float[8] x) => (float[8] y) { y = Exp(x) }"))
    report["profile"]["costs"][0] |= {"seconds": 1e-3, "operations": operations, "bytes": moved}
    assert verdict in show(report)("#verdict").text


def test_links_mark_the_producer_and_are_history(show, gathered, browser, texts):
    find = show(timed(gathered(named_layers()), {1: 1e-4, 2: 1e-4, 3: 1e-4, 4: 9e-4}))

    def place():
        step = find("#graph .chosen").get_attribute("data-step")
        return [step, *texts("#nodes .found .name, #nodes .marked button")]

    def follow(node, tensor):
        find(f"#nodes button[data-node='{node}'][data-tensor='{tensor}']").click()
        return place()

    places = [
        place(),
        follow(1, "/encoder/layer.0/Relu_output_0"),
        follow(0, "/encoder/layer.0/MatMul_output_0"),  # it is fused into the same step
    ]
    assert places == [
        ["4"],
        ["1", "/encoder/layer.0/Relu", "/encoder/layer.0/Relu_output_0"],
        ["1", "/encoder/layer.0/MatMul", "/encoder/layer.0/MatMul_output_0"],
    ]
    browser.back()
    assert place() == places[1]
    browser.refresh()
    assert place() == places[1]
    browser.back()
    assert place() == places[0]
    browser.forward()
    browser.forward()
    assert place() == places[2]
    for ending, step in [("#2", "2"), ("#99&node=x", "4"), ("#3&node=99&kernel=no", "3")]:
        browser.get(browser.current_url.partition("#")[0] + ending)
        assert place() == [step]


CUT_OFF = """
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    const [range, cut] = [document.createRange(), []];
    while (walker.nextNode()) {
        const { data, parentElement: parent } = walker.currentNode;
        if (!data.trim() || !parent.checkVisibility() || parent.closest("title")) continue;
        range.selectNode(walker.currentNode);
        const text = range.getBoundingClientRect();
        const exceeds = (element, low, high) => {
            const box = element.getBoundingClientRect();
            return text[low] < box[low] - 1 || text[high] > box[high] + 1;
        };
        // A box of the graph must hold its text. Elsewhere, only scrolling down may be needed.
        const box = parent.closest(".step, .partition")?.querySelector("rect:last-of-type");
        let scrolls = false;
        for (let each = box ?? parent; each; each = box ? null : each.parentElement) {
            const { overflowY } = getComputedStyle(each);
            if (!box && overflowY === "visible" && each !== document.body) continue;
            scrolls ||= overflowY === "auto";
            const isBelow = !scrolls && exceeds(each, "top", "bottom");
            if (isBelow || exceeds(each, "left", "right") || data.includes("…")) cut.push(data);
        }
    }
    return cut;
"""


def test_no_text_is_cut_off(show, gathered, browser):
    proto = named_layers()
    proto.graph.node[-1].output[0] = proto.graph.output[0].name = "last_hidden_state_" * 5
    proto.graph.node[-1].name = "/model/decoder/layers.11/self_attention/" * 4
    report = gathered(proto, name="a_model_with_a_rather_long_name_int8_v2.onnx")
    timed(report, {1: 1e-8, 2: 2e-8, 3: 1e-8, 4: 2e-8})
    try:
        for width, height in (1920, 1000), (1280, 650), (1024, 650):
            metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
            find = show(report)
            assert browser.execute_script(CUT_OFF) == [], width
            find("#search").send_keys("softmax\n")
            find("#language").click()
            assert find("#code").text.startswith("kernel")
            find("#search").send_keys(" ")
            assert browser.execute_script(CUT_OFF) == [], width
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_control_flow_shows_what_ran(show, gathered, texts):
    proto = model(
        """(float[4] x, bool flag) => (float[4] y) {
            last = Loop(trips, yes, x) <body = body (int64 i, bool go, float[4] v)
                => (bool on, float[4] next) { on = Identity(go)  next = Softmax(v) }>
            y = If(flag) <then_branch = a () => (float[4] up) { up = Exp(last) },
                else_branch = b () => (float[4] down) {
                    wide = Tile(last, times)  large = Softmax(wide)
                    zero = Constant<value_int = 0>()  sums = CumSum(large, zero)
                    down = Gather(sums, four)
                }>
        }""",
        trips=np.array(30),
        yes=np.array(True),
        times=np.array([1000]),
        four=np.array([5, 50, 500, 3000]),
    )
    find = show(gathered(proto, ["flag=true"]))
    assert "large" not in find("#memory").text and "last" in find("#memory").text
    find("#search").send_keys("next\n")
    assert texts("#summary dt")[0] == "This step, run 30 times"
    find("#nodes button[data-tensor=v]").click()
    assert find("#summary h2").text == find("#nodes .found b").text == "Loop"
    find("#graph .skipped").click()
    assert texts("#summary dd") == ["did not run"]
    assert find("#summary button").text.startswith("in the else branch of step")
    find("#summary button").click()
    assert find("#summary h2").text == "If"
    assert "large" in show(gathered(proto, ["flag=false"]))("#memory").text


def test_a_model_that_cannot_run_has_its_code_and_the_reason(show, gathered):
    proto = model("(float[4] x, int64[2] i) => (float[2] y) { s = Softmax(x)  y = Gather(s, i) }")
    find = show(gathered(proto, ["x=[1,2,3,4]", "i=[0,9]"]))
    assert "index 9 is out of range" in find("#problem").text
    assert find("#slowest").text == find("#roofline").text == "Nothing was timed."
    assert find("#code").text.startswith("kernel0_softmax:")
    assert find(".peak").text.startswith("Peak 16 B")


def test_a_very_large_graph_can_be_searched_and_read(show, gathered):
    layers = 1500
    proto = model(f"(float[8, 8] t0) => (float[8, 8] t{layers}) {{ t{layers} = Relu(t0) }}")
    del proto.graph.node[:]
    for n in range(layers):
        proto.graph.node.append(
            onnx.helper.make_node("Softmax", [f"t{n}"], [f"t{n + 1}"], axis=n % 2)
        )
    find = show(gathered(proto))
    assert "Launches\n1,500" in find("#facts").text and find(".peak").text.startswith("Peak 512 B")
    find("#search").send_keys("softmax")
    assert find("#matches .note").text == "and 1452 more"
    find("#search").send_keys(" t1499\n")
    box, view = find("#graph .chosen").rect, find("#graph").rect
    assert find("#nodes .found .name").text == "t1499"
    assert view["y"] < box["y"] < view["y"] + view["height"]


def test_a_choice_in_one_view_shows_in_all(show, gathered, browser):
    report = gathered(layers())
    timed(report, {1: 1e-4, 2: 1e-5})  # keeps the roofline's points apart
    find = show(report)
    find("#graph [data-step='1']").click()
    assert find("#summary h2").text == "MatMul + Relu"
    assert "product" in find("#nodes").text and "Gemm" not in find("#nodes").text
    assert "loop.contract mul" in find("#loop").text and "cpu." in find("#summary").text
    assert "@kernel0_matmul" in find("#kernel").text
    assert find("#code").text.startswith("kernel0_matmul:")
    assert "MatMul + Relu" in find("#slowest .related").text
    assert find("#nodes summary").text == "Alive on the CPU: 64 B"

    point = find("#roofline [data-step='2']")
    point.click()
    assert find("#graph .chosen .label").text == find("#summary h2").text == "Gemm"
    assert find("#roofline .chosen").get_attribute("cx") == point.get_attribute("cx")
    assert find("#code").text.startswith("kernel1_gemm:")

    find("#nodes button").click()  # the tensor that it reads
    assert find("#summary h2").text == "MatMul + Relu"
    browser.switch_to.active_element.send_keys("j")
    assert find("#summary h2").text == "Gemm"


def test_search_leads_from_a_node_without_code_to_the_kernel_that_reads_it(show, gathered):
    find = show(gathered(layers()))
    find("#graph [data-step='2']").click()
    find("#search").send_keys("flat\n")
    assert find("#summary h2").text == "MatMul + Relu"
    assert find("#nodes .found").text.startswith("Flatten\nNo code of its own")


def test_names_stay_text(show, gathered, browser):
    proto = layers()
    proto.graph.node[1].name = HOSTILE
    proto.graph.node[2].output[0] = proto.graph.node[3].input[0] = f"t{HOSTILE}"
    proto.graph.input[0].name = proto.graph.node[0].input[0] = f"x{HOSTILE}"
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    find = show(gathered(proto, name="<img src=x>$script.onnx"))
    find("#search").send_keys("matmul </script>")
    assert HOSTILE in find("#matches").text
    find("#matches button").click()
    assert find("#nodes .found .name").get_attribute("textContent") == HOSTILE
    assert f"x{HOSTILE}" in find("#made-up").text and f"t{HOSTILE}" in find("#memory").text
    find("#memory td button").click()
    browser.refresh()
    assert find("#nodes .marked button").text == f"t{HOSTILE}"
    assert browser.title == "<img src=x>$script.onnx · onnxcc"
    assert browser.execute_script("return [document.images.length, document.scripts.length]") == [
        0,
        2,
    ]


def test_a_gpu_partition_has_ptx_its_own_peak_and_no_times(show, gathered, texts):
    proto = model("""(float[n, 16] x) => (string[n, 16] words) {
        soft = Softmax(x)  y = Softmax<axis = 0>(soft)  words = Cast<to = 8>(y)
    }""")
    find = show(gathered(proto, providers=("cuda", "cpu"), simulates=True, shapes=(("n", (8,)),)))
    assert find("#language").text == "PTX" and ".entry kernel0_softmax" in find("#code").text
    assert find("#graph .partition.cuda").text == "cuda · partition 1"
    assert "the GPU is simulated" in find("#problem").text and texts("#summary dd") == []
    assert find("#made-up").text.startswith("Made-up inputs: x [8, 16]. The sizes here")
    assert find(".cuda .peak").text.startswith("Peak 1.02 kB on the GPU")
    assert "on the CPU" in find(".cpu .peak").text
    find("#graph .step.host + .step.host").click()
    assert find("#summary h2").text == "copy to cuda"


def test_a_model_without_kernels_has_a_page(show, gathered):
    find = show(gathered(model("(float[2] x) => (float[2] y) { y = Identity(x) }")))
    assert find("#summary h2").text == "input x"
    assert find("#memory").text == "The model stores no intermediate tensor."


def test_partitions_lie_one_below_the_other_around_their_steps(show, gathered, browser):
    proto = model("""(float[n] x, string[n] texts) => (float[n] y, float[n] z) {
        soft = Softmax(x)  words = Cast<to = 8>(soft)  back = Cast<to = 1>(words)
        y = Exp(back)  other = Cast<to = 1>(texts)  z = Tanh(other)
    }""")
    report = gathered(proto)
    find = show(report)
    areas = [each.rect for each in browser.find_elements("css selector", ".partition rect")]
    assert len(areas) == len(report["partitions"]) > 1
    for above, below in itertools.pairwise(areas):
        assert above["y"] + above["height"] < below["y"]
    for number, step in enumerate(report["steps"]):
        if step["partition"] is not None:
            area, box = areas[step["partition"]], find(f"#graph [data-step='{number}']").rect
            assert area["y"] < box["y"] < area["y"] + area["height"] - box["height"]


def test_a_path_too_long_for_the_layout_library_is_laid_out(show, gathered, browser):
    show(gathered(layers()))
    heights = browser.execute_script("""
        const step = (_, number) => ({ number, partition: 0, sources: number ? [number - 1] : [] });
        const steps = Array.from({ length: 5000 }, step);
        return layOut(steps, steps.map(() => 40)).places.map((place) => place.y);
    """)
    assert len(heights) == 5000 and heights == sorted(set(heights))
