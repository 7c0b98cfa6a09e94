import re

import pytest
import yaml

import jax_mlm
from helpers import ROOT
from jax_mlm.config.checking import as_settings, config_class, known_keys, validate
from jax_mlm.config.request import read_request
from jax_mlm.config.settings import flattened
from jax_mlm.objectives.registry import OBJECTIVES
from jax_mlm.training.builder import early_config
from jax_mlm.training.train import planned_stages
from jax_mlm.utils.hosts import Hosts

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [code for page in PAGES for code in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def test_every_key_is_documented_with_its_default():
    rows = dict(
        re.findall(r"^\| `([\w.]+)` \| (.*?) \| .*\|$", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    )
    assert rows.keys() == {key for kind in OBJECTIVES for key in known_keys(config_class(kind))}
    defaults = {}
    for kind in [*OBJECTIVES, "masked"]:
        defaults |= flattened(as_settings(validate({"run_dir": "runs/CONFIG", "objective": {"kind": kind}})))
    defaults["data.train"] = defaults["data.train"][0]["path"]
    assert {key: yaml.safe_load(text.strip("`")) for key, text in rows.items()} == defaults


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/api.md").read_text()
    assert all(name in page and getattr(jax_mlm, name) for name in jax_mlm.__all__)


def test_the_examples_work(tmp_path):
    assert len(blocks("python")) >= 2
    for code in blocks("python"):
        exec(code, {})
    for text in blocks("yaml"):
        (tmp_path / "config.yaml").write_text(text)
        request = read_request(tmp_path / "config.yaml", None)
        assert all(early_config(own) for own in (request, *(x.request for x in planned_stages(request, Hosts()))))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
