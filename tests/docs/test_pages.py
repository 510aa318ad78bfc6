"""Links, generated pages and the version."""

import re
import runpy

import pytest
from pages import BLOCK, PAGES, ROOT

import onnx_grad_ext


def anchors(text):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", text), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^):]+)\)", BLOCK.sub("", PAGES[page])):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target.read_text(encoding="utf-8")), link


def test_the_api_page_is_current_and_complete():
    script = runpy.run_path(str(ROOT / "scripts" / "list_api.py"))
    assert PAGES["docs/api.md"] == script["page"](), "run scripts/list_api.py"
    assert {*script["NAMES"], "cmake_prefix_path"} == set(onnx_grad_ext.__all__)


def test_the_messages_on_the_page_of_errors_exist():
    def squeezed(text):
        """A message may be split over several string literals."""
        return re.sub(r'\bf"|["\s]', "", text)

    paths = [*ROOT.glob("python/**/*.py"), *ROOT.glob("csrc/**/*.cpp")]
    sources = squeezed("".join(path.read_text(encoding="utf-8") for path in paths))
    cells = re.findall(r"^\| (`[^|]+)", PAGES["docs/errors.md"], re.M)
    messages = re.findall(r"`(.+?)`", "".join(cells))
    assert messages and not [each for each in messages if squeezed(each) not in sources]


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (.+)", PAGES["CHANGELOG.md"], re.M)[1] == onnx_grad_ext._C.VERSION
