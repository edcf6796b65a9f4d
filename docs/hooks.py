"""MkDocs hooks that generate the command reference and the list of rules, and add the examples."""

import html
import inspect
import re
from pathlib import Path

import typer
from mkdocs.structure.files import File

from tensorvitals import rules
from tensorvitals.cli import COMMANDS

EXAMPLES = Path(__file__).parents[1] / "examples"
# A rule's settings are class attributes, so its `Args:` are in no signature.
RULE_OPTIONS = (
    "{members: false, merge_init_into_class: false,"
    " docstring_options: {warn_unknown_params: false, warn_missing_types: false}}"
)


def on_files(files, config):
    """Add the example scripts to the site, as text files so that a browser displays them."""
    for script in sorted(EXAMPLES.glob("*.*")):
        files.append(File.generated(config, f"examples/{script.name}.txt", abs_src_path=script))
    return files


def on_page_markdown(markdown, **_):
    """Fill in the generated sections, and point links to examples at the site's copies."""
    for marker, generate in {"<!-- commands -->": commands, "<!-- rules -->": rule_classes}.items():
        if marker in markdown:
            markdown = markdown.replace(marker, "\n".join(generate()))
    return re.sub(r"\]\(\.\./(examples/\w+\.\w+)\)", r"](\1.txt)", markdown)


def commands():
    """Yield the Markdown lines of each command's usage, help text and options."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    for function in COMMANDS:
        app.command()(function)
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=name)
        usage = " ".join(["tensorvitals", name, *command.collect_usage_pieces(context)])
        yield f"## {name}\n\n```text\n{usage}\n```\n"
        for paragraph in inspect.cleandoc(command.help).split("\n\n"):
            # Click marks a paragraph that must not be rewrapped with a line that holds \b.
            if paragraph.startswith("\b"):
                yield f"```text{paragraph[1:]}\n```\n"
            else:
                yield f"{html.escape(paragraph, quote=False)}\n"
        yield "| argument | meaning |\n|---|---|"
        for parameter in command.params:
            if record := parameter.get_help_record(context):
                flags, meaning = record
                yield f"| <code>{table_cell(flags)}</code> | {table_cell(meaning)} |"
        yield ""


def table_cell(text):
    """Return the text on one line, with the characters that Markdown interprets escaped."""
    return re.sub(r"[&<>|*_\[\]]", lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def rule_classes():
    """Yield the Markdown lines of each built-in rule and watchpoint, with its default settings."""
    for name in sorted(rules.__all__):
        rule = getattr(rules, name)
        if inspect.isclass(rule) and issubclass(rule, rules.Rule) and rule is not rules.Rule:
            defaults = [f"`{key}={value!r}`" for key, value in rule.default_settings().items()]
            yield f"::: tensorvitals.rules.{name}\n    options: {RULE_OPTIONS}\n"
            yield f"Kind: `{rule.kind}`. Defaults: {', '.join(defaults)}.\n"
