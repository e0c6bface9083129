import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.cells import hold

from jupyter_gpu_guard.settings import GpuGuardSettings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRAITS = GpuGuardSettings.class_own_traits(config=True)


def test_the_settings_page_has_each_trait_with_its_default_and_help():
    lines = (ROOT / "docs" / "settings.md").read_text().partition("## The page")[0].splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:3] == "| `"]
    assert {name: (default, text) for name, default, text in rows} == {
        f"`{name}`": (f"`{trait.default_value!r}`", " ".join(trait.help.split()))
        for name, trait in TRAITS.items()
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_real_settings_and_links_only_to_what_exists(page):
    text = page.read_text()
    assert set(re.findall(r"GpuGuard\.(\w+)", text)) <= TRAITS.keys()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_api_page_s_example_runs(share_server):
    server = share_server()
    server.notebook("A.ipynb").run(hold(1, cache=2))
    server.holder("A.ipynb", state="idle")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.S)[1]
    env = os.environ | {"URL": server.url, "TOKEN": server.token}
    printed = subprocess.check_output([sys.executable, "-c", example], env=env, text=True)
    assert printed == "Released A.ipynb. That freed 2 GiB.\n"
