"""mnist-web and its page, in Chromium."""

import contextlib
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import gradloom as gl
import numpy as np
import pytest
from gradloom_examples.mnist import digits, models
from gradloom_examples.mnist.evaluate import main as mnist_eval
from gradloom_examples.mnist.web import main as mnist_web
from support.example_commands import output, refusal
from support.wasm import needs_wasm

pytestmark = needs_wasm


def arc(x, y, width, height, start, end):
    """Part of an ellipse, in degrees from the right, clockwise."""
    angles = np.radians(np.linspace(start, end, 14))
    return [*zip(x + width * np.cos(angles), y + height * np.sin(angles), strict=True)]


# Each digit's strokes, in a unit square.
STROKES = [
    [arc(0.5, 0.5, 0.32, 0.5, -90, -450)],
    [[(0.55, 0), (0.45, 1)]],
    [[*arc(0.5, 0.27, 0.3, 0.27, 190, 400), (0.15, 1), (0.9, 0.97)]],
    [arc(0.45, 0.24, 0.3, 0.24, 210, 450) + arc(0.45, 0.74, 0.35, 0.26, -90, 150)],
    [[(0.25, 0), (0.12, 0.55), (0.88, 0.52)], [(0.72, 0), (0.66, 1)]],
    [[(0.3, 0), (0.24, 0.42), *arc(0.45, 0.7, 0.33, 0.3, -110, 150)], [(0.3, 0), (0.85, 0)]],
    [[(0.68, 0), (0.35, 0.3), *arc(0.5, 0.74, 0.29, 0.26, 180, -180)]],
    [[(0.12, 0.03), (0.85, 0), (0.42, 1)]],
    [arc(0.5, 0.23, 0.25, 0.23, 90, 450), arc(0.5, 0.73, 0.29, 0.27, -90, 270)],
    [[*arc(0.47, 0.25, 0.28, 0.25, 0, -360), (0.66, 1)]],
]


@contextlib.contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", mnist_web.__module__, "--port=0", *arguments]
    # A shell's background jobs inherit a Ctrl-C that is ignored.
    options = {"text": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


@pytest.fixture(scope="module")
def address():
    with serving() as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextlib.contextmanager
def visiting(browser, address, **options):
    """The loaded page, which must report no error and ask no other host for anything."""
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(120_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        context.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
        page.goto(address)
        page.wait_for_selector("main[aria-busy=false], #error:visible")
        assert page.inner_text("#error") == ""
        yield page
        assert faults == []


@pytest.fixture
def page(browser, address):
    with visiting(browser, address) as page:
        yield page


def on_pad(page, strokes, size=0.7, corner=(0.15, 0.15)):
    box = page.locator("#pad").bounding_box()
    return [((np.array(stroke) * size + corner) * box["width"] + (box["x"], box["y"])).tolist() for stroke in strokes]


def draw(page, strokes, *place):
    page.click("#clear")
    for first, *rest in on_pad(page, strokes, *place):
        page.mouse.move(*first)
        page.mouse.down()
        for point in rest:
            page.mouse.move(*point)
        page.mouse.up()


def seen(page):
    script = "canvas => [...canvas.getContext('2d').getImageData(0, 0, 28, 28).data]"
    return np.reshape(page.locator("#seen").evaluate(script), (28, 28, 4))[..., 3]


def probabilities(page):
    return np.array([float(text[:-1]) / 100 for text in page.locator("#probabilities output").all_inner_texts()])


def centre_of_mass(image):
    return (np.indices(image.shape) * image).sum(axis=(1, 2)) / image.sum()


def extent(image):
    return np.ptp(np.argwhere(image > 100), axis=0).max() + 1


def test_drawn_digits_are_read_and_look_like_mnists(page):
    real = digits.sample("test").images
    assert np.abs([centre_of_mass(image) - 14 for image in real]).max() <= 0.5
    assert np.median([extent(image) for image in real]) == 20
    for digit, strokes in enumerate(STROKES):
        draw(page, strokes)
        assert page.inner_text("#answer") == str(digit)
        assert probabilities(page).argmax() == digit and probabilities(page).sum() == pytest.approx(1, abs=0.006)
        assert np.abs(centre_of_mass(seen(page)) - 14).max() <= 0.55 and extent(seen(page)) == 20
        assert real.sum(axis=(1, 2)).min() < seen(page).sum() < real.sum(axis=(1, 2)).max()


def test_size_and_place_do_not_matter(page):
    draw(page, STROKES[4])
    large = seen(page)
    draw(page, STROKES[4], 0.25, (0.72, 0.03))
    assert page.inner_text("#answer") == "4" and np.abs(seen(page) - large).mean() < 3


def test_a_tap_a_stroke_that_leaves_the_pad_and_clearing(page):
    for strokes in ([[(0.5, 0.5)]], [[(0.5, 0), (0.5, 1.6)]]):
        draw(page, strokes)
        assert seen(page).any() and probabilities(page).sum() == pytest.approx(1, abs=0.006)
    page.click("#clear")
    page.hover("#pad")
    assert page.inner_text("#answer") == "?" and not seen(page).any()


def test_a_finger_on_a_phone(browser, address):
    with visiting(browser, address, viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True) as page:
        send = page.context.new_cdp_session(page).send
        for stroke in on_pad(page, STROKES[4]):
            for place, (x, y) in enumerate(stroke):
                event = {"type": "touchMove" if place else "touchStart", "touchPoints": [{"x": x, "y": y}]}
                send("Input.dispatchTouchEvent", event)
            send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert page.inner_text("#answer") == "4"
        assert page.evaluate("[scrollY, document.documentElement.scrollWidth]") == [0, 360]


@pytest.mark.parametrize("name", ["weights.gguf", "model.onnx", "graph.gguf"])
def test_test_digits_get_the_probabilities_of_the_given_model(browser, tmp_path, name):
    network, test = models.Network(gl.Context(threads=1), "mnist-fc"), digits.sample("test")
    if name == "graph.gguf":
        pixels = network.ctx.input((3, 784), "uint8", name="pixels")
        network.ctx.graph(network(digits.scaled(pixels))).save(tmp_path / name)
    else:
        models.save(network, tmp_path / name)
    wanted = gl.softmax(network(digits.scaled(network.ctx.constant(test.images[:40])))).numpy()
    with serving(tmp_path / name) as address, visiting(browser, address) as page:
        for index in (3, 27):
            page.get_by_label(f"Test digit {index}", exact=True).click()
            np.testing.assert_array_equal(seen(page), test.images[index])
            np.testing.assert_allclose(probabilities(page), wanted[index], atol=6e-4)
            assert f"label {test.labels[index]}" in page.inner_text("#caption")
            page.click("#more")


def download(page, folder):
    with page.expect_download() as started:
        page.click("#download")
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path


def assert_trains_to_97(page, folder, capsys, *test_files):
    page.click("#train")
    page.wait_for_selector("#status:has-text('Reached 97%'), #error:visible", timeout=400_000)
    heights = [float(pair.split(",")[1]) for pair in page.get_attribute("#loss-chart polyline", "points").split()]
    assert len(heights) >= 10 and heights[-1] > heights[0] + 20
    accuracy = float(page.inner_text("#accuracy")[:-1])
    report = output(capsys, mnist_eval, download(page, folder), *test_files)
    assert accuracy >= 97 and float(re.search(r"test_acc=([\d.]+)", report)[1]) == pytest.approx(accuracy, abs=0.011)


def test_training_on_the_bundled_digits(page, tmp_path, capsys):
    assert page.is_disabled("#download") and len(page.workers) == 1
    assert_trains_to_97(page, tmp_path, capsys)
    draw(page, [STROKES[8][0] + STROKES[7][0]])
    before = probabilities(page)
    page.select_option("#network", "trained")
    assert np.abs(probabilities(page) - before).max() > 0.002
    draw(page, STROKES[3])
    assert page.inner_text("#answer") == "3"


def test_training_on_all_of_mnist(browser, data_dir, tmp_path, capsys):
    folder = data_dir / "mnist"
    with (
        serving(data_dir / "gguf" / "mnist-cnn-f32.gguf", "--data", folder) as address,
        visiting(browser, address) as page,
    ):
        assert "60,000" in page.inner_text("#status")
        assert_trains_to_97(page, tmp_path, capsys, *sorted(folder.glob("t10k-*")))


def test_pausing_going_on_and_starting_over(page, tmp_path):
    steps = []
    for _ in range(2):
        page.evaluate("train.click(), train.click()")
        page.wait_for_selector("#status:has-text('Paused')")
        steps.append(page.inner_text("#steps"))
    assert steps == ["20", "40"]
    with serving(download(page, tmp_path)):
        page.select_option("#network", "trained")
    page.click("#reset")
    page.wait_for_selector("#status:has-text('4,000')")
    assert page.input_value("#network") == "served" and page.is_disabled("#download")
    assert page.locator("polyline").count() == 0


@pytest.mark.parametrize("name", ["network.gguf", "step.gguf", "worker.mjs"])
def test_a_file_that_does_not_arrive_is_reported(browser, address, name):
    with browser.new_context() as context:
        context.route(f"**/{name}", lambda route: route.fulfill(status=404))
        page = context.new_page()
        page.goto(address)
        assert name.partition(".")[0] in page.wait_for_selector("#error").inner_text()


def test_only_the_pages_files_are_served(address):
    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}../web.py")


def test_refusals(tmp_path, capsys):
    assert "make wasm" in refusal(capsys, mnist_web, "--port=0", "--wasm", tmp_path)
    assert "no train-images" in refusal(capsys, mnist_web, "--port=0", "--data", tmp_path)
    assert "missing.gguf" in refusal(capsys, mnist_web, "--port=0", tmp_path / "missing.gguf")
    assert "65535" in refusal(capsys, mnist_web, "--port=70000")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refusal(capsys, mnist_web, "--port", taken.getsockname()[1])
