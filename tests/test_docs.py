"""The docs' examples run, and their links and flags lead somewhere.

A new code block is run by default, in a folder and a process of its own. What it takes for granted
is in doc_prelude.py. If it cannot run here, list it in `CANNOT_RUN`.
"""

import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from doc_blocks import RUNNERS, Block, in_a_new_process
from doc_prelude import write_files
from markdown_it import MarkdownIt

from tensorvitals.cli import main

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
MARKDOWN = MarkdownIt().enable("table")

# Both lists know a block by some of its text.
CANNOT_RUN = {
    "make demo": "it installs packages, and runs these tests",
    "python -m benchmarks": "it takes minutes, and gigabytes of disk",
    "tensorvitals ui": "it serves until Ctrl-C",
    "writers.Wandb()": "it sends to a hosted service",
    "writers.Comet(": "it sends to hosted services",
    "from_pretrained(": "it downloads a model",
}
SLOW = (
    "tensorvitals run ",
    "tensorvitals replay",
    "vitals.replay(",
    "--request",
    "tensorvitals dump",
    "DistributedDataParallel(model)\n",
    "torch.compile(",
    "LlamaConfig",
    "Trainer(",
    "accelerator",
    "peft",
)

ONLY_SHOWN = ("", "text", "json")


def tokens_of(page):
    for token in MARKDOWN.parse(page.read_text(encoding="utf-8")):
        yield token
        yield from token.children or ()


BLOCKS = [
    Block(page.name, token.map[0] + 1, token.info, token.content)
    for page in PAGES
    for token in tokens_of(page)
    if token.type == "fence" and token.info not in ONLY_SHOWN
]


def each_block(is_listed):
    blocks = [
        pytest.param(b, id=f"{b.page}:{b.line}", marks=[pytest.mark.slow] * b.has_any(SLOW))
        for b in BLOCKS
        if b.has_any(CANNOT_RUN) == is_listed
    ]
    return pytest.mark.parametrize("block", blocks)


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    in_a_new_process(folder, write_files)
    return folder


@each_block(is_listed=False)
def test_the_example_runs(block, files, tmp_path):
    if "jq " in block.code and not shutil.which("jq"):
        pytest.skip("needs jq")
    in_a_new_process(shutil.copytree(files, tmp_path / "work"), RUNNERS[block.language], block)


@each_block(is_listed=True)
def test_an_example_that_cannot_run_here_is_well_formed(block, capsys):
    if block.language == "python":
        block.compiled()
        return
    for command, _ in block.commands():
        program, *arguments = shlex.split(command, comments=True)
        if program == "tensorvitals":
            help_of(capsys, *arguments)
        if program == "make":
            assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
        if [program, *arguments[:1]] == ["python", "-m"]:
            module = ROOT / arguments[1].replace(".", "/")
            assert module.with_suffix(".py").is_file() or (module / "__main__.py").is_file()


@each_page
def test_commands_in_the_text_have_the_flags_that_it_gives_them(page, capsys):
    for token in tokens_of(page):
        if token.type == "code_inline" and re.match(r"tensorvitals [a-z]", token.content):
            known = re.findall(r"--[\w-]+", help_of(capsys, token.content.split()[1]))
            assert set(re.findall(r"--[\w-]+", token.content)) <= set(known), token.content


@each_page
def test_relative_links_and_their_anchors_resolve(page):
    broken = []
    for token in tokens_of(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and not (url := urlsplit(link)).scheme:
            target = page.parent / unquote(url.path) if url.path else page
            if not target.exists() or (url.fragment and url.fragment not in anchors_of(target)):
                broken.append(link)
    assert not broken


def anchors_of(page):
    """As GitHub makes them."""
    tokens = list(tokens_of(page))
    titles = (tokens[n + 1].content for n, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def help_of(capsys, command, *arguments):
    """The arguments are parsed before the help is shown."""
    with pytest.raises(SystemExit) as stop:
        main([command, "--help", *arguments])
    printed = capsys.readouterr()
    assert stop.value.code == 0, printed.err
    return printed.out
