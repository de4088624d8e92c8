"""Every example and every code block of the manual runs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlx_lattice.cli.train import write_demo_tiles

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
ENVIRONMENT = {
    **os.environ,
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}


def run(*command, cwd):
    done = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT, text=True, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    "example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name
)
@pytest.mark.native
def test_example(example, tmp_path):
    assert run(sys.executable, example, cwd=tmp_path)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if BLOCK.search(p.read_text()) and p.name != "pytorch.md"],
    ids=lambda path: path.name,
)
@pytest.mark.native
def test_code_blocks(page, tmp_path):
    """A page's Python is one script, and its commands follow.

    `make` and `pip` are CI's own steps, and `make test-torch` runs the page that needs PyTorch.
    """
    write_demo_tiles(tmp_path / "scans")
    blocks = BLOCK.findall(page.read_text())
    run(
        sys.executable,
        "-c",
        "\n".join(code for language, code in blocks if language == "python"),
        cwd=tmp_path,
    )
    for command in (
        line for language, code in blocks if language == "sh" for line in code.splitlines()
    ):
        if target := re.match(r"make ([\w-]+)", command):
            assert f"\n{target[1]}:" in (ROOT / "Makefile").read_text()
        elif command.startswith("pdal"):
            if not shutil.which("pdal"):
                pytest.skip("PDAL is not installed")
            run("bash", "-c", command, cwd=tmp_path)
        elif command.startswith("cd "):
            tmp_path /= command.split()[1]
        elif not command.startswith("pip"):
            full_run = "mlx-lattice train" in command and "--steps" not in command
            assert run("bash", "-c", command + " --steps 3" * full_run, cwd=tmp_path)


def test_no_code_block_goes_unrun():
    fences = [re.findall(r"^```(\w*)", page.read_text(), re.MULTILINE)[::2] for page in PAGES]
    others = [(p.name, f) for p, on in zip(PAGES, fences) for f in on if f not in ("python", "sh")]
    assert others == []


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_is_current_and_describes_every_name(tmp_path):
    run(sys.executable, "-m", "scripts.reference", tmp_path, cwd=ROOT)
    written, kept = (
        {page.name: page.read_text() for page in folder.glob("*.md")}
        for folder in (tmp_path, ROOT / "docs/reference")
    )
    assert written == kept, "run `make reference`"


def test_a_missing_description_is_found():
    from pdoc.doc import Function

    from scripts.reference import gaps

    def scale(x, factor):
        """Scales ``x``."""

    entry = Function("made_up", "scale", scale, ("made_up", "scale"))
    assert list(gaps(entry, scale)) == ["made_up.scale does not describe factor"]


def test_the_page_of_errors_quotes_real_messages():
    source = " ".join(path.read_text() for path in (ROOT / "mlx_lattice").rglob("*.py"))
    source = re.sub(r'"\s+f?"', "", source)
    quoted = re.findall(
        r"^\| (?!the message)([^|]+) \|", (ROOT / "docs/errors.md").read_text(), re.M
    )
    assert len(quoted) > 10 and [words for words in quoted if words not in source] == []
