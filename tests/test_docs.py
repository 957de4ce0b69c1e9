"""The examples, and every Python and console block of the docs, run and print what they show."""

import re
import shlex
import sys

import pytest

from sandbox import ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


@pages_with("console")
def test_console_blocks(page, tmp_path):
    for block in blocks(page, "console"):
        for command, shown in re.findall(r"^\$ attn-registry (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
            status = int(found[1]) if (found := re.search(r"# exits with (\d)", command)) else 0
            arguments = shlex.split(command, comments=True)
            printed = run(sys.executable, "-m", "attn_registry", *arguments, status=status, cwd=tmp_path)
            assert not shown or words(printed) == words(shown), printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([\w./-]+)[#)]", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.slow
def test_a_real_model_gives_the_same_greedy_tokens_on_a_left_padded_batch():
    printed = run(sys.executable, ROOT / "examples/generate.py", "--rounds", "0", "--tokens", "24")
    assert "Paris" in printed
    assert "needs mask" in printed
    assert printed.endswith("The greedy tokens are the same.\n")
