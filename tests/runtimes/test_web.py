"""Drives examples/web in Chromium. CONTRIBUTING.md says what it needs."""

import functools
import http.server
import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from spirals import EXAMPLES, EXPORT, eager_losses

RUNTIME = os.environ.get("ONNX_GRAD_EXT_WEB_RUNTIME")
#: Gives the pages a copy of ONNX Runtime Web that is just ort.mjs and ort.wasm.
ENTRY = """
import { env } from "./ort.mjs";
export * from "./ort.mjs";
env.wasm.wasmPaths = { wasm: new URL("ort.wasm", import.meta.url).href };
"""
READ_MAP = """
const map = document.getElementById("map");
return Array.from(map.getContext("2d").getImageData(0, 0, map.width, map.height).data);
"""

pytestmark = pytest.mark.skipif(not RUNTIME, reason="opt in with ONNX_GRAD_EXT_WEB_RUNTIME")


@pytest.fixture
def address(tmp_path):
    for page in (EXAMPLES / "web").glob("*.html"):
        shutil.copy(page, tmp_path)
    library = tmp_path / "node_modules" / "onnxruntime-web" / "dist"
    library.mkdir(parents=True)
    for file in Path(RUNTIME).resolve().iterdir():
        (library / file.name).symlink_to(file)
    if not (entry := library / "ort.wasm.min.mjs").exists():
        entry.write_text(ENTRY)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def browser():
    webdriver = importlib.import_module("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.add_argument("--headless")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium has none for root.
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as chrome:
        yield chrome


def settled(browser, *starts):
    from selenium.webdriver.support.wait import WebDriverWait

    status = browser.find_element(value="status")
    WebDriverWait(browser, 120).until(lambda _: status.text.startswith(("Failed", *starts)))
    return status.text


def test_the_page_draws_eagers_map(address, browser, tmp_path):
    from matplotlib import cbook
    from PIL import Image

    subprocess.run([sys.executable, EXAMPLES / "saliency.py", "--output", tmp_path], check=True)
    path = tmp_path / "picture.png"
    Image.open(cbook.get_sample_data("grace_hopper.jpg")).resize((200, 235)).save(path)
    example = runpy.run_path(str(EXAMPLES / "saliency.py"))
    labels, saliency = example["Saliency"]().eval()(example["load"](path, 320))
    want = np.clip(saliency[0].numpy() / np.quantile(saliency, 0.995), 0, 1)

    browser.get(address)
    assert settled(browser, "Ready") == "Ready."
    browser.find_element(value="file").send_keys(str(path))
    assert settled(browser, "ImageNet") == f"ImageNet class {labels[0]}"
    got = np.reshape(browser.execute_script(READ_MAP), (235, 200, 4))[..., 0] / 255
    assert np.linalg.norm(got - want) < example["TOLERANCE"] * np.linalg.norm(want)


def test_the_page_trains_as_eager_does_and_predicts(address, browser, tmp_path):
    EXPORT["write"](tmp_path)
    browser.get(f"{address}train.html")
    assert settled(browser, "Ready") == "Ready."
    browser.find_element(value="train").click()
    assert settled(browser, "After") == "After 200 steps, 100% of new points are right."
    losses = json.loads(browser.find_element(value="losses").get_attribute("data-losses"))
    np.testing.assert_allclose(losses[:50], eager_losses(50), rtol=1e-2)
    browser.save_screenshot(tmp_path / "train.png")
