"""The README's commands run, and the docs' links lead somewhere."""

import re
import shlex
from pathlib import Path

from graphs import build, weight
from projects import cli, write_photos

ROOT = Path(__file__).parents[2]


def test_the_readmes_commands_run(project, monkeypatch):
    text = (ROOT / "README.md").read_text()
    job = project(
        build(
            "(float[1, 3, 8, 8] input) => (float[1, 8, 6, 6] y) { y = Conv(input, w) }",
            w=weight(8, 3, 3, 3),
        )
    )
    monkeypatch.chdir(job.folder)
    (job.folder / "input").rename("samples")
    write_photos(job.folder / "photos", 3)
    (job.folder / "my.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    commands = re.findall(r"(?:^|`)quantline ([^`\n#]+)", text, re.MULTILINE)
    assert [command.split()[0] for command in commands] == [
        "convert",
        "explore",
        "quantize",
        "init",
    ]
    for command in commands:
        assert cli(*shlex.split(command)).exit_code == 0, command
    for target in re.findall(r"^make (\w+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def test_every_link_in_the_docs_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            path = page.parent / name if name else page
            assert path.exists(), (page.name, link)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            slugs = [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
            assert not anchor or anchor in slugs, (page.name, link)
