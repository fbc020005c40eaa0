"""The manual is true: its code runs, and its links, commands and flags exist."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.networks import floats, parsed
from tests.support.outside import ROOT
from tests.support.surface import surface
from tests.support.tflite_cases import INT8, network

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The text generator needs a model and a tokenizer, and has a test of its own.
EXAMPLES = sorted({*(ROOT / "examples").glob("*.py")} - {ROOT / "examples" / "generate_text.py"})
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
MODEL = """g (float[batch,3,32,32] input) => (float[batch,8] output) {
    conv = Conv (input, w)  relu = Relu (conv)  pool = GlobalAveragePool (relu)
    output = Flatten (pool) }"""


def name_of(path):
    return str(path.relative_to(ROOT))


def run_script(script, folder):
    (folder / "model.onnx").write_bytes(parsed(MODEL, w=floats(8, 3, 3, 3)).SerializeToString())
    (folder / "model.tflite").write_bytes(bytes(network(INT8)))
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("page", [x for x in PAGES if CODE.search(x.read_text())], ids=name_of)
def test_a_page_s_python_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))  # a `default` address of its own
    (tmp_path / "page.py").write_text("\n".join(CODE.findall(page.read_text())))
    run_script("page.py", tmp_path)


@pytest.mark.parametrize("example", EXAMPLES, ids=name_of)
def test_an_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    run_script(shutil.copy(example, tmp_path), tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_commands_and_flags_exist(page):
    text, offered = page.read_text(), surface()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", CODE.sub("", text)):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked)
    for command, rest in re.findall(
        r"(?:`|^ *(?:\.venv/bin/)?)layertap (\w+)( -[^`\n]*| \S+ -[^`\n]*|(?=`))",
        text,
        re.MULTILINE,
    ):
        assert f"layertap {command}" in offered
        for flag in re.findall(r" (--[a-z0-9-]+)", rest):
            assert flag == "--help" or f"layertap {command} {flag}" in offered
    for module in re.findall(r"python -m (benchmarks\.\w+)", text):
        path = ROOT / module.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists()


def test_the_readme_leads_to_every_page():
    reached = "".join(page.read_text() for page in (PAGES[0], ROOT / "docs/benchmarks.md"))
    assert [name_of(page) for page in PAGES[1:] if f"{page.name})" not in reached] == []


def test_the_readme_s_collector_needs_no_other_server():
    lines = re.findall(r"^layertap collect.*", PAGES[0].read_text(), re.MULTILINE)
    assert lines and not any("--otlp" in line for line in lines)


def test_the_architecture_page_has_every_folder():
    listed = set(re.findall(r"`([a-z_/]+)/`", (ROOT / "docs/architecture.md").read_text()))
    packages = {
        name_of(x.parent) for depth in ("*", "*/*") for x in ROOT.glob(f"{depth}/__init__.py")
    }
    assert packages - listed == set()
    assert [name for name in listed if not (ROOT / name).is_dir()] == []


def test_the_readme_says_whose_it_is_not_and_what_was_not_tried():
    text = " ".join(PAGES[0].read_text().split())
    assert "not affiliated with or endorsed by Arm" in text
    untried = text.partition("Not tried: ")[2].partition(". ")[0]
    assert all(name in untried for name in ("Arm hardware", "Streamline", "Grafana"))
