"""Whatever the pages and the source name exists: links, files, tests, commands and options."""

import io
import re
import shlex
from contextlib import redirect_stderr, redirect_stdout
from functools import lru_cache
from unittest import mock

import pytest

from tests.data import REPOSITORY
from trt_deform import cli
from trt_deform.cli import arguments

from .pages import NAMES, Page

_FOLDERS = ("benchmarks", "docs", "export", "jetson", "plugins", "tests", "tools", "trt_deform")
_PATH = re.compile(rf"(?<![\w./-])(?:\./)?((?:{'|'.join(_FOLDERS)}|\.ci)/[\w./-]*)")
#: A page may leave these folders out of a source file's name.
_ROOTS = ("", "trt_deform", "export/trt_deform_export", "plugins", "plugins/kernels", "plugins/ops")
_SOURCES = (".py", ".cpp", ".cu", ".cuh", ".h", ".sh", ".txt", ".pbtxt")
#: Files that the reader is told to write.
_TO_BE_WRITTEN = re.compile(r"\b(scale|toy)\.")
_NOT_OUR_FOLDERS = ("build/", "fp32/", "include/", "lib/")
_OTHER_PROGRAMS_OPTIONS = {
    *("--system-site-packages", "--runtime", "--no-build-isolation", "--no-cache-dir"),
    *("--stronglyTyped", "--int8", "--gpu", "--headers", "--sms", "--orin", "--seed", "--kind"),
    *("--timeout", "--peers", "--tensorrt-python", "--labels"),
}


def broken_links(page):
    for link in page.links:
        if "://" in link:
            continue
        name, _, anchor = link.partition("#")
        target = page.path.parent / name
        linked = Page.named(target) if target.is_file() and anchor else page
        if not target.exists() or (anchor and anchor not in linked.anchors):
            yield link


def missing_paths(text):
    """Of those that start with one of the repository's folders. A page may have an anchor."""
    for match in _PATH.finditer(text):
        name = match[1].rstrip(".")
        anchor = re.match(r"#([\w-]+)", text[match.end() :])
        if _TO_BE_WRITTEN.search(name):
            continue
        if not (REPOSITORY / name).exists():
            yield name
        elif anchor and anchor[1] not in Page.named(name).anchors:
            yield name + anchor[0]


def missing_files(page):
    for line in page.shell:
        yield from missing_paths(line)
        for module in re.findall(r"python3? -m ((?:benchmarks|tests|tools)[\w.]*)", line):
            path = REPOSITORY / module.replace(".", "/")
            if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists()):
                yield module
    for span in page.spans:
        is_source = re.fullmatch(r"\w+/[\w/]*(\.py)?|[\w/]+\.(cuh?|cpp|h)", span)
        if is_source and span.endswith(("/", *_SOURCES)) and not _TO_BE_WRITTEN.search(span):
            found = any((REPOSITORY / root / span).exists() for root in _ROOTS)
            if not found and span not in _NOT_OUR_FOLDERS:
                yield span


def missing_tests(page):
    for name in re.findall(r"\btest_(?!cfg)\w+", " ".join(page.shell)):
        files = list((REPOSITORY / "tests").rglob("test_*.py"))
        if not any(file.stem == name or f"def {name}(" in file.read_text() for file in files):
            yield name


def parse(words):
    """What the command line prints for these words, and its status, with no command run."""
    output = io.StringIO()
    commands = mock.Mock(MAPPED=arguments.commands.MAPPED)
    getattr(commands, words[0] if words else "none").return_value = 0
    stubbed = mock.patch.object(arguments, "commands", commands)
    with stubbed, redirect_stdout(output), redirect_stderr(output):
        try:
            status = cli.main(words)
        except SystemExit as stop:
            status = stop.code
    return output.getvalue(), status


@lru_cache(maxsize=None)
def options():
    """Each command's options."""
    names = re.findall(r"^    (\w+)", parse(["--help"])[0], re.MULTILINE)
    return {name: set(re.findall(r"--[\w-]+", parse([name, "--help"])[0])) for name in names}


def wrong_commands(page):
    for line in page.shell:
        if line in page.spans:
            yield from _wrong_mentions(line)
            continue
        # An inner $(...) is a command of its own, and one word of the outer command.
        for command in (re.sub(r"\$\(.*?\)", "x", line), *re.findall(r"\$\((.*?)\)", line)):
            for text in re.findall(r"(?:^\s*|&& )trt-deform (.*?)(?= && |$)", command):
                output, status = parse(shlex.split(text, comments=True))
                if status:
                    yield f"{text}: {output.splitlines()[-1]}"


def _wrong_mentions(span):
    """A sentence names only a part of a command, such as `build --fp16` or `--strict`."""
    first, *rest = re.sub(r"^trt-deform ", "", span).split() or [""]
    named = {word for word in (first, *rest) if re.fullmatch(r"--[\w-]+", word)}
    if first in options():
        yield from sorted(named - options()[first])
    elif first.startswith("--"):
        yield from sorted(named - _OTHER_PROGRAMS_OPTIONS.union(*options().values()))
    elif span.startswith("trt-deform ") and first != "COMMAND":
        yield span


def wrong_installs(page):
    """Targets that the Makefile lacks, and extras that the package lacks."""
    text = "\n".join(page.shell)
    for target in re.findall(r"^make ([a-z][\w-]*)", text, re.MULTILINE):
        if f"\n{target}:" not in (REPOSITORY / "Makefile").read_text():
            yield target
    for extras in re.findall(r"pip install '\.\[(.*?)\]'", text):
        project = (REPOSITORY / "pyproject.toml").read_text()
        yield from (extra for extra in extras.split(",") if f"\n{extra} = [" not in project)


def modules_of_tests(page):
    """Only contributors should have to run one."""
    if page.path.name != "architecture.md":
        yield from re.findall(r"-m (tests\.[\w.]+)", page.text)


CHECKS = (broken_links, missing_files, missing_tests, wrong_commands, wrong_installs)


def faults(page):
    return [fault for check in (*CHECKS, modules_of_tests) for fault in check(page)]


@pytest.mark.parametrize("name", NAMES)
def test_a_page_names_only_what_exists(name):
    assert faults(Page.named(name)) == []


def test_the_readme_links_to_every_page():
    assert set(NAMES[1:]) <= set(Page.named("README.md").links)


def test_the_source_cites_only_pages_that_exist():
    cited = {
        (str(file.relative_to(REPOSITORY)), name)
        for folder in _FOLDERS
        for file in (REPOSITORY / folder).rglob("*")
        if file.suffix in _SOURCES and REPOSITORY / "tests/docs" not in file.parents
        for name in re.findall(r"\bdocs/[\w./#-]*\w", file.read_text(encoding="utf-8"))
    }
    assert any(name == "docs/plugins.md" for _, name in cited)
    assert sorted((file, name) for file, name in cited if list(missing_paths(name))) == []


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("[a](gone.md)", "gone.md"),
        ("[a](export.md#gone)", "export.md#gone"),
        ("# Here\n[a](#here) and [b](#there)", "#there"),
        ("| a |\n| --- |\n| ![b](gone.jpg) |", "gone.jpg"),
        ('<img src="gone.jpg">', "gone.jpg"),
        ("`tests/gone/`", "tests/gone/"),
        ("`docs/export.md#gone`", "docs/export.md#gone"),
        ("`graph/gone.py`", "graph/gone.py"),
        ("`gone.cuh`", "gone.cuh"),
        ("```sh\njetson/gone.sh m.onnx\n```", "jetson/gone.sh"),
        ("`python -m benchmarks.gone`", "benchmarks.gone"),
        ("`pytest -k test_that_is_gone`", "test_that_is_gone"),
        ("```sh\ntrt-deform build m.onnx \\\n  --fp17\n```", "--fp17"),
        ("```sh\ntrt-deform quantize m.onnx\n```", "required: --calibration"),
        ("```sh\ntrt-deform export a:b --resize crop\n```", "invalid choice"),
        ("```sh\ntrt-deform doctor && trt-deform bench\n```", "required: engine"),
        ('```sh\n./detect "$(trt-deform plugin)"\n```', "invalid choice"),
        ("`build --strict`", "--strict"),
        ("`--gone 3`", "--gone"),
        ("`trt-deform gone`", "gone"),
        ("`make gone`", "gone"),
        ("`pip install '.[export,gone]'`", "gone"),
        ("`python -m tests.export.zoo`", "tests.export.zoo"),
    ],
)
def test_a_wrong_page_is_caught(text, fault):
    (found,) = set(faults(Page(REPOSITORY / "docs/wrong.md", text)))
    assert fault in found
