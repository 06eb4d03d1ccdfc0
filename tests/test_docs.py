"""The README and the manual: their code runs, their commands and audit files parse, and their links lead somewhere."""

import ast
import re
import shlex
import shutil
import tomllib
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from torch import nn
from typer.main import get_command

import shaketable as st
from shaketable.cli.main import app
from shaketable.harness.config.audit_file import AuditFile

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CLASSES = ["normal", "outer", "inner", "ball"]
AUDIT = """
data = { source = "files", path = "windows.npz", rate = 12000, split = "test", healthy = ["normal"] }
model = [{ name = "deployed", load = "deployed.safetensors" }]
matrix = { curve = 0 }
threat = [{ name = "sensor", snr_db = 30 }]
require = [{ goal = "miss-damage", robustness = 0.9 }]
"""


@cache
def parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def find_blocks(page, language):
    return [token for token in parse_tokens(page) if token.type == "fence" and token.info == language]


def parametrize_pages(having=None):
    pages = [page for page in PAGES if having is None or find_blocks(page, having)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def make_tone_problem(windows_per_recording=1):
    """What the pages take the reader to have: windows, their labels and recordings, and a model that knows them."""
    tones = torch.sin(0.2 * torch.arange(1, 5)[:, None] * torch.arange(2048))
    y = torch.arange(4).repeat_interleave(16 * windows_per_recording)
    x = tones[y, None] + 0.3 * torch.randn(len(y), 1, 2048, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(nn.Flatten(), nn.Linear(2048, 4, bias=False))
    model.load_state_dict({"1.weight": tones / 256})
    return {"model": model, "x": x, "y": y, "recordings": torch.arange(len(y)) // windows_per_recording}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The reader's directory: an audit file, its finished report, and the files of a logger."""
    directory, problem = tmp_path_factory.mktemp("project"), make_tone_problem()
    st.save_model(problem["model"], directory / "deployed.safetensors", classes=CLASSES)
    np.savez(directory / "windows.npz", x=problem["x"].numpy(), y=np.array(CLASSES)[problem["y"]])
    (directory / "audit.toml").write_text(AUDIT)
    assert st.audit(directory / "audit.toml", out=directory / "report", progress=False).passed
    for label, name in enumerate(CLASSES):
        (directory / "logs" / name).mkdir(parents=True)
        problem["x"][problem["y"] == label].numpy().tofile(directory / "logs" / name / "monday.f32")
    return directory


@parametrize_pages("python")
def test_python_blocks_and_their_functions_run(page, project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    uncalled = set()
    problem = make_tone_problem(windows_per_recording=5 if page.name == "alarm-rules.md" else 1)
    names = {"__name__": __name__, "st": st, "uncalled": uncalled, **problem}
    for block in find_blocks(page, "python"):
        tree = ast.parse("\n" * (block.map[0] + 1) + block.content)  # so that a traceback shows the page's own lines
        for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
            uncalled.add(title := f"{function.name}, at line {function.lineno}")
            function.body[:0] = ast.parse(f"uncalled.discard({title!r})").body
        exec(compile(tree, page, "exec", dont_inherit=True), names)
    for test in [value for name, value in names.items() if name.startswith("test_")]:
        test()
    assert not uncalled


@parametrize_pages("toml")
def test_toml_is_an_audit_file_or_a_part_of_one(page):
    for block in find_blocks(page, "toml"):
        file = AuditFile.model_validate(tomllib.loads(AUDIT) | {"require": []} | tomllib.loads(block.content))
        for spec in (file.data, *file.components):
            if spec.reference.startswith("shaketable."):
                spec.bind_options(ROOT, base_directory=ROOT)  # checks the options' values


@parametrize_pages("sh")
def test_commands_parse_and_name_files_that_exist(page):
    commands = get_command(app).commands
    for line in (line for block in find_blocks(page, "sh") for line in block.content.splitlines()):
        words = shlex.split(re.sub(r"\[(--[^]]*)\]", r"\1", line), comments=True)
        if words[:1] == ["shaketable"]:
            commands[words[1]].make_context(words[1], words[2:])
        for path in (word for word in words if re.match("(benchmarks|docs|examples|tests)/", word)):
            assert (ROOT / path).exists()


@parametrize_pages()
def test_every_block_names_its_language(page):
    """One that does not would escape the tests above."""
    languages = {token.info for token in parse_tokens(page) if token.type in ("fence", "code_block")}
    assert languages <= {"python", "toml", "sh", "csv", "text"}


def list_anchors(page):
    """As GitHub makes them."""
    titles = (
        parse_tokens(page)[at + 1].content
        for at, token in enumerate(parse_tokens(page))
        if token.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@parametrize_pages()
def test_links_resolve(page):
    addresses = [
        child.attrs.get("href") or child.attrs["src"]
        for token in parse_tokens(page)
        for child in token.children or ()
        if child.type in ("link_open", "image")
    ]
    for link in (link for link in map(urlsplit, addresses) if not link.scheme):
        target = (page.parent / link.path).resolve() if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in list_anchors(target), link.geturl()


def test_api_reference_lists_every_public_name():
    documented_names = set(re.findall(r"`(\w+)[(`]", (ROOT / "docs/api.md").read_text()))
    assert set(st.__all__) <= documented_names
