import re

import pytest

from tests import manual

PLAIN = {
    page: blocks
    for page in manual.PAGES
    if (blocks := [block for block in manual.examples(page) if not manual.NEEDS_EXTRAS.search(block[1])])
}


@pytest.mark.parametrize("page", PLAIN, ids=manual.title)
def test_the_examples_give_what_the_page_shows(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.run(PLAIN[page], cli)


@pytest.mark.parametrize("shown", ["removed 3 dropouts", "removed 2 dropouts\n2 dead"])
def test_output_that_is_out_of_date_is_found(shown, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError):
        manual.run([("console", f"$ onnxdrop strip models/digits.onnx\n{shown}\n")], cli)


def prose(page):
    return manual.BLOCK.sub("", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", manual.PAGES, ids=manual.title)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings], path


def test_the_readme_leads_to_every_page():
    readme = prose(manual.PAGES[0])
    assert [name for name in map(manual.title, manual.PAGES[1:]) if f"]({name})" not in readme] == []
