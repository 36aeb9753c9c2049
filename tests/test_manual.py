"""The manual's links, and the paths that it names, lead somewhere."""

import re

import pytest

from tests.support.shared import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
on_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@on_each_page
def test_links_lead_to_pages_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@on_each_page
def test_paths_into_the_repository_exist(page):
    folders = "tests|trainer_compiler|runtime|templates|benchmarks|model_specs|scripts|examples"
    paths = re.findall(rf"(?<![\w/.])(?:{folders})/[\w./*-]*\w", page.read_text(encoding="utf-8"))
    assert [path for path in paths if not any(ROOT.glob(path))] == []


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("serving.md", r"^vllm serve .*--lora-modules .*--max-lora-rank"),
        ("serving.md", r"^sglang serve .*--lora-paths"),
        ("serving.md", r"^python \S*convert_lora_to_gguf.py (?s:.*)Qwen3.5[^.]*3.8, merge first"),
        ("switching.md", r"Axolotl takes a mean on each GPU"),
    ],
    ids=["vLLM", "SGLang", "llama.cpp", "Axolotl's loss"],
)
def test_what_other_tools_need_or_do_differently_is_said(name, pattern):
    assert re.search(pattern, (ROOT / "docs" / name).read_text(encoding="utf-8"), re.MULTILINE)
