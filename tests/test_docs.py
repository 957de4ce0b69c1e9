"""The examples, and every Python and console block of the docs, run and print what they show."""

import dataclasses
import inspect
import re
import runpy
import shlex
import sys

import pytest

import attn_registry as ar
from attn_registry import toolkit
from sandbox import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


def words(text):
    return text.replace("─", "").split()


@pytest.mark.slow
@pages_with("python")
def test_python_blocks(page, tmp_path):
    """A page is one program. A line that starts with '# >' is what it prints."""
    program = "\n".join(blocks(page, "python"))
    (tmp_path / "page.py").write_text(program)
    shown = " ".join(re.findall(r"^\s*# > ?(.*)", program, re.MULTILINE))
    assert words(run(sys.executable, "page.py", cwd=tmp_path)) == words(shown)


@pytest.mark.slow
@pages_with("console")
def test_console_blocks(page, tmp_path):
    for block in blocks(page, "console"):
        for command, shown in re.findall(r"^\$ attn-registry (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
            status = int(found[1]) if (found := re.search(r"# exits with (\d)", command)) else 0
            arguments = shlex.split(command, comments=True)
            printed = run(sys.executable, "-m", "attn_registry", *arguments, status=status, cwd=tmp_path)
            assert not shown or words(printed) == words(shown), printed


@pages_with("yaml")
def test_yaml_blocks_are_config_files(page, tmp_path, monkeypatch):
    for index, block in enumerate(blocks(page, "yaml")):
        (tmp_path / f"{index}.yaml").write_text(block)
        monkeypatch.setenv("ATTN_REGISTRY_CONFIG", str(tmp_path / f"{index}.yaml"))
        choice = ar.select(ar.Spec(num_heads=1, head_size=8, dtype="float32"), platform="cpu")
        assert choice.source == "ATTN_REGISTRY_CONFIG"


def test_the_tutorial_shows_the_real_plugin():
    page, plugin = ROOT / "docs/tutorial.md", ROOT / "plugins/tutorial"
    assert blocks(page, "python")[0] == (plugin / "attn_tutorial.py").read_text()
    assert blocks(page, "toml")[0] in (plugin / "pyproject.toml").read_text()


@pytest.mark.parametrize("name", ["Backend", "Capability", "Hardware", "Package", "Fact", "Option", "Call", "Batch"])
def test_the_contracts_reference_has_every_field(name):
    text = (ROOT / "docs/contract.md").read_text()
    fields = dataclasses.fields(getattr(ar, name, None) or getattr(toolkit, name))
    assert [field.name for field in fields if not re.search(rf"`[^`]*\b{field.name}\b[^`]*`", text)] == []


API = runpy.run_path(ROOT / "docs/api_reference.py")


def test_the_api_reference_is_current():
    assert API["page"]() == (ROOT / "docs/api.md").read_text(), "Run: make docs"


def undocumented(name, value):
    """What the docstring of a function or class leaves out."""
    text = API["docstring"](value)
    if not text or text.startswith(f"{name}("):
        yield f"{name}: a docstring"
    if isinstance(value, type):
        text += "".join(API["docstring"](base) for base in value.__bases__)
        for own, member in API["members"](value).items():
            yield from undocumented(f"{name}.{own}", member)
    if not callable(value) or name in API["NO_CONSTRUCTOR"]:
        return
    parameters = API["parameters"](value)
    yield from (f"{name}: {each.name}" for each in parameters if not re.search(rf"(?m)^    \**{each.name}: ", text))
    if inspect.isfunction(value):
        if parameters and value.__annotations__["return"] not in (None, "None") and "Returns:" not in text:
            yield f"{name}: Returns"
        if re.search(r"(?m)^ +raise ", inspect.getsource(value)) and "Raises:" not in text:
            yield f"{name}: Raises"


def test_every_public_function_and_class_documents_its_arguments_result_and_errors():
    named = [(name, value) for _, name, value in API["public_objects"]() if name not in API["VALUES"]]
    assert [gap for each in named for gap in undocumented(*each)] == []


def test_the_chart_has_the_performance_pages_figures():
    ratios = runpy.run_path(ROOT / "docs/chart.py")["ratios"]()
    assert re.findall(r">([\d.]+x)</text>", (ROOT / "docs/speed.svg").read_text()) == list(ratios.values()), "make docs"


def test_the_table_of_first_choices():
    text = (ROOT / "docs/backends.md").read_text()
    for row, card in (
        ("SM75", "t4"),
        ("SM80", "a100"),
        ("SM80", "rtx5090"),
        ("SM90", "h100"),
        ("SM10x", "b200"),
        ("AMD", "mi300x"),
    ):
        cells = re.search(rf"^\| {row}.*", text, re.MULTILINE)[0].split("|")[2:5]
        spec = ar.Spec(
            num_heads=32, num_kv_heads=8, head_size=128, dtype="fp16" if card == "t4" else "bf16", causal=True
        )
        pins = [ar.select(spec.replace(form=form), platform=card).pin for form in ("dense", "varlen", "decode")]
        assert pins == [cell.split("`")[1] for cell in cells], card


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([\w./-]+)[#)]", page.read_text()):
        assert (page.parent / target).exists(), target
    for target, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings], anchor
