"""Uses the page in Chromium."""

import itertools

import pytest

from onnxcc.devtools.explore.document import write_document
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


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report's page, and gives the function that finds an element of it."""

    def find(selector):
        return browser.find_element("css selector", selector)

    def open_page(report):
        (tmp_path / "page.html").write_text(write_document(report), encoding="utf-8")
        browser.get((tmp_path / "page.html").as_uri())
        find("body[aria-busy=false]")
        return find

    yield open_page
    # An error in a script is logged, and so is any request, which the page's policy refuses.
    assert browser.get_log("browser") == []


def test_a_choice_in_one_view_shows_in_all(show, gathered):
    report = gathered(layers())
    report["profile"]["costs"][1]["seconds"] = 1e-4  # keeps the roofline's points apart
    report["profile"]["costs"][2]["seconds"] = 1e-5
    find = show(report)
    find("#graph [data-step='1']").click()
    assert find("#summary h2").text == "MatMul + Relu"
    assert "product" in find("#nodes").text and "Gemm" not in find("#nodes").text
    assert "loop.contract mul" in find("#loop").text and "cpu." in find("#summary").text
    assert "@kernel0_matmul" in find("#kernel").text
    assert find("#code").text.startswith("kernel0_matmul:")
    assert find("#slowest .related").text.startswith("MatMul + Relu")
    assert "64 B in slot 0" in find("#memory .related title").get_attribute("textContent")

    point = find("#roofline [data-step='2']")
    point.click()
    assert find("#graph .chosen .label").text == find("#summary h2").text == "Gemm"
    assert find("#roofline .chosen").get_attribute("cx") == point.get_attribute("cx")
    assert find("#code").text.startswith("kernel1_gemm:")

    find("#nodes button").click()  # the tensor that it reads
    assert find("#summary h2").text == "MatMul + Relu"
    find("body").send_keys("j")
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
    proto.graph.input[0].name = proto.graph.node[0].input[0] = f"x{HOSTILE}"
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    find = show(gathered(proto, name="<img src=x>$script.onnx"))
    find("#search").send_keys("matmul </script>")
    assert HOSTILE in find("#matches").text
    find("#matches button").click()
    assert find("#nodes .found .name").get_attribute("textContent") == HOSTILE
    assert f"x{HOSTILE}" in find("#facts").get_attribute("textContent")
    assert browser.title == "<img src=x>$script.onnx · onnxcc"
    assert browser.execute_script("return [document.images.length, document.scripts.length]") == [
        0,
        2,
    ]


def test_a_gpu_page_shows_ptx_and_why_it_has_no_profile(show, gathered):
    proto = model("(float[n, 16] x) => (float[n, 16] y) { y = Softmax(x) }")
    find = show(gathered(proto, providers=("cuda", "cpu"), simulates=True))
    assert find("#language").text == "PTX" and ".entry kernel0_softmax" in find("#code").text
    assert find("#graph .partition.cuda").text == "cuda · partition 1"
    assert "the GPU is simulated" in find("#roofline").text
    assert "Time" not in find("#summary").text


def test_a_model_without_kernels_has_a_page(show, gathered):
    find = show(gathered(model("(float[2] x) => (float[2] y) { y = Identity(x) }")))
    assert find("#summary h2").text == "input x"
    assert find("#memory").text == "The model needs no workspace."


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
        return layOut(Array.from({ length: 5000 }, step)).places.map((place) => place.y);
    """)
    assert len(heights) == 5000 and heights == sorted(set(heights))
