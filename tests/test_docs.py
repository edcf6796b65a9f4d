"""The manual builds, its examples run, and its links and flags are valid.

A new code block is run by default, in a folder and a process of its own. The names and files that
it takes for granted are in doc_prelude.py. If it cannot run here, list it in `CANNOT_RUN`. The
tutorial's blocks depend on each other, so they run in order in one folder.
"""

import inspect
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from doc_blocks import RUNNERS, Block, follow_tutorial, in_a_new_process
from doc_prelude import write_files
from markdown_it import MarkdownIt

import tensorvitals as vitals
from tensorvitals.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
MARKDOWN = MarkdownIt().enable("table")

# Both lists identify a block by some of its text.
CANNOT_RUN = {
    "make demo": "it installs packages, and runs these tests",
    "python -m benchmarks": "it takes minutes, and gigabytes of disk",
    "tensorvitals ui": "it serves until Ctrl-C",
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
TUTORIAL = "tutorial.md"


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


def is_slow(block):
    """Each line of a shell block starts a process."""
    return block.has_any(SLOW) or (
        block.language in ("sh", "console") and block.code.count("\n") > 1
    )


def each_block(is_listed):
    blocks = [
        pytest.param(
            b, id=f"{b.page}:{b.line}", marks=[pytest.mark.slow] * (not is_listed and is_slow(b))
        )
        for b in BLOCKS
        if b.has_any(CANNOT_RUN) == is_listed and b.page != TUTORIAL
    ]
    return pytest.mark.parametrize("block", blocks)


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    in_a_new_process(folder, write_files)
    return folder


@pytest.mark.one_in(4)
@each_block(is_listed=False)
def test_the_example_runs(block, files, tmp_path):
    if "jq " in block.code and not shutil.which("jq"):
        pytest.skip("needs jq")
    in_a_new_process(shutil.copytree(files, tmp_path / "work"), RUNNERS[block.language], block)


@pytest.mark.slow
def test_the_tutorial_finds_and_fixes_its_bug_with_the_output_that_it_shows(tmp_path):
    script = Path(shutil.copy(ROOT / "examples" / "tutorial.py", tmp_path))
    blocks = [block for block in BLOCKS if block.page == TUTORIAL]
    in_a_new_process(tmp_path, follow_tutorial, script, blocks)


def test_the_readme_shows_the_finding_of_the_tutorial():
    _, shown = (token.content for token in tokens_of(ROOT / "README.md") if token.info == "text")
    assert shown in (ROOT / "docs" / TUTORIAL).read_text(encoding="utf-8")


def test_the_manual_builds_with_every_public_name_and_command(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    process = subprocess.run(build, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    pages = {page.stem: page.read_text(encoding="utf-8") for page in tmp_path.glob("*.html")}

    documented = set(re.findall(r'id="tensorvitals\.(?:\w+\.)*(\w+)"', pages["api"]))
    assert set(public_names(vitals)) - documented == {"__version__"}
    for command in COMMANDS:
        assert f'id="{command.__name__}"' in pages["commands"]
    for name, page in pages.items():
        assert not re.findall(r'<(?:script|link|img)[^>]*="(?:https?:)?//[^>]*', page), name


def public_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield from public_names(value) if inspect.ismodule(value) else [name]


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
    """Return the anchors of a page's headings, as GitHub makes them, and its generated ones."""
    tokens = list(tokens_of(page))
    titles = (tokens[n + 1].content for n, t in enumerate(tokens) if t.type == "heading_open")
    headings = {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
    text = page.read_text(encoding="utf-8")
    commands = [command.__name__ for command in COMMANDS] if "<!-- commands -->" in text else []
    return {*headings, *commands, *re.findall(r"(?m)^::: (\S+)", text)}


def help_of(capsys, command, *arguments):
    """Return a command's help. Wrong arguments fail, since they are parsed before it is shown."""
    with pytest.raises(SystemExit) as stop:
        main([command, "--help", *arguments])
    printed = capsys.readouterr()
    assert stop.value.code == 0, printed.err
    return printed.out
