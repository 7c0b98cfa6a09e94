"""The manual agrees with the code, and keeps its form. `slow/test_manual.py` runs its shell examples."""

import inspect
import re

import pytest
import yaml

import jax_mlm
from helpers import ROOT
from jax_mlm.cli.main import parsers
from jax_mlm.config.checking import as_settings, config_class, known_keys, validate
from jax_mlm.config.settings import flattened
from jax_mlm.evaluation.config import EvaluateConfig
from jax_mlm.inference.model import Model
from jax_mlm.objectives.registry import OBJECTIVES

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]
API = (ROOT / "docs/api.md").read_text()
TRAINING_KEYS = {key for kind in OBJECTIVES for key in known_keys(config_class(kind))}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(text, language):
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """The (file, anchor) of each link within the project."""
    for link in re.findall(r"\]\((?!http)(.*?)\)", prose(page)):
        target, _, anchor = link.partition("#")
        yield (page.parent / (target or page.name)).resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def written_parameters(function):
    """The parameters as the manual writes them: with defaults, and without annotations or `self`."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return str(inspect.Signature(parameters)).replace("'", '"')


def test_the_manual_has_at_most_18000_words():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 18_000


@each_page
def test_no_line_has_over_120_characters(page):
    assert [line for line in page.read_text().splitlines() if len(line) > 120] == []


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        if anchor:
            assert anchor in anchors(target)


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in PAGES} - linked == {(ROOT / "README.md").resolve()}


@each_page
def test_the_named_benchmarks_exist(page):
    for path in re.findall(r"benchmarks/\w+\.py", page.read_text()):
        assert (ROOT / path).exists()


def test_every_key_is_documented_with_its_default():
    entries = re.findall(r"`([\w.]+)` \((.*?)\)(?=[:,])", prose(ROOT / "docs/configuration.md"))
    documented = {key: yaml.safe_load(text.strip("`")) for key, text in entries if key in TRAINING_KEYS}
    defaults = {}
    for kind in [*OBJECTIVES, "masked"]:  # Where objectives share a key, the page gives the default for masking.
        config = validate({"run_dir": "runs/CONFIG", "objective": {"kind": kind}})
        defaults |= flattened(as_settings(config))
    defaults["data.train"] = defaults["data.train"][0]["path"]
    assert documented == defaults


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_named_keys_exist(page):
    sections = "model|objective|data|train|optimizer|evaluation|checkpoint|compute|mesh|distributed|prepare|search"
    named = re.findall(rf"(?<=[`' ])((?:{sections})\.\w+)(?=[`=])", page.read_text())
    not_keys = {"train.py", "train.csv", "model.head"}
    assert set(named) - TRAINING_KEYS - set(known_keys(EvaluateConfig)) - not_keys == set()


def test_the_named_flags_exist():
    top, commands = parsers()
    for page in MANUAL:
        for command, rest in re.findall(r"jax-mlm ([a-z]+)([^`\n]*)", "".join(blocks(page.read_text(), "sh"))):
            assert set(re.findall(r"--[\w-]+", rest)) <= set(re.findall(r"--[\w-]+", commands[command].format_help()))
        for command in re.findall(r"`jax-mlm ([a-z]+)", page.read_text()):
            assert command in commands, top.format_help()


def test_every_public_name_is_documented():
    in_prose = re.findall(r"`(\w+)`", API)
    called = re.findall(r"(\w+)\(", "".join(blocks(API, "text")))
    assert set(jax_mlm.__all__) - {*in_prose, *called} == set()


def test_every_public_method_of_a_model_is_documented():
    section = API.partition("## A loaded model")[2]
    public = {name for name in vars(Model) if not name.startswith("_")}
    assert public - set(re.findall(r"`(\w+)[`(]", section)) == set()


def test_the_written_signatures_are_the_real_ones():
    listings = " ".join(code for page in MANUAL for code in blocks(page.read_text(), "text"))
    listings = " ".join(listings.split())
    functions = {name: getattr(jax_mlm, name) for name in jax_mlm.__all__}
    for name, function in functions.items():
        if inspect.isfunction(function) and not name.startswith("register_"):
            assert name + written_parameters(function) in listings


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_masking_examples_run(page):
    [code] = blocks((ROOT / page).read_text(), "python")
    exec(code, {})
