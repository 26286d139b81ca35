"""The manual's links resolve, it names the options that exist, and its examples for `mini` run."""

import inspect
import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import hoifast
from hoifast import InpaintRequest, Pipeline, Request
from hoifast.cli import main
from hoifast.loading.bundle import MINI
from hoifast.pipeline import InpaintCallOptions, RefineCallOptions

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]
STUDIES = "mini.md", "results.md"  # their commands take many minutes
OTHER_PROGRAMS_OPTIONS = {"--hoi_data_root", "--hoi_type", "--syn_model", "--hoi_path"}
OTHER_PROGRAMS_NAMES = {"inference2.py", "TORCH_HOME", "CUDAARCHS"}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", read(page))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def invocations(script):
    """The arguments of each `hoifast` command in a shell script."""
    found = re.findall(r"(?:^|&&)\s*(?:\$ |\w+=\S+ )?hoifast (.+)", script.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]


def commands(group=main):
    for command in group.commands.values():
        yield from commands(command) if isinstance(command, click.Group) else [command]


def examples(page):
    """What needs only `mini`, in order. A Python example may go on with the last one's pipeline."""
    on_mini = False
    for language, code in FENCE.findall(read(page)):
        if language == "python":
            on_mini = '"mini"' in code or (on_mini and not re.search(r"Pipeline\.|OpenAI", code))
            yield from [code] * on_mini
        else:
            yield from (each for each in invocations(code) if "mini" in each and each[0] != "serve")


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_page(PAGES)
def test_links_lead_to_files_and_headings_that_exist(page):
    for file, anchor in links(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors(file), f"{file.name}#{anchor}"


def test_the_readme_links_every_page_and_every_picture_is_shown():
    assert set(MANUAL[1:]) <= {file for file, _ in links(MANUAL[0])}
    assert set((ROOT / "docs").iterdir()) <= {file for page in MANUAL for file, _ in links(page)}


def test_the_readme_tests_as_ci_does():
    assert f"&& {read(ROOT / '.ci/run').splitlines()[-1]}\n" in read(MANUAL[0])


@each_page(PAGES)
def test_documented_commands_have_their_options_and_choices(page):
    scripts = [code for _, code in FENCE.findall(read(page))] + re.findall(r"`([^`]+)`", prose(page))
    for arguments in (each for script in scripts for each in invocations(script) if each[0] != "COMMAND"):
        command = main
        while isinstance(command, click.Group) and arguments:
            command = command.commands[arguments.pop(0)]
        given, _, _ = command.make_parser(click.Context(command)).parse_args(arguments)
        for option in command.params:
            if isinstance(option.type, click.Choice) and isinstance(given.get(option.name), str):
                assert given[option.name] in option.type.choices


def test_the_manual_names_every_option_and_no_other():
    spellings = [
        {*option.opts, *option.secondary_opts}
        for command in commands()
        for option in command.params
        if isinstance(option, click.Option)
    ]
    named = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", "".join(map(read, MANUAL))))
    assert [each for each in spellings if not each & named] == []

    for page in (each for each in PAGES if each.name not in STUDIES):
        quoted = re.findall(r"`(--[^`]+)`", prose(page))
        unknown = set(re.findall(r"--[\w-]+", " ".join(quoted))).difference(*spellings, {"--help"})
        assert unknown <= OTHER_PROGRAMS_OPTIONS, page


def test_the_python_reference_names_every_public_name_and_argument():
    calls = {name: each for name, each in inspect.getmembers(Pipeline, inspect.isroutine) if name[0] != "_"}
    public = {*hoifast.__all__, *calls, *Request.model_fields, *InpaintRequest.model_fields}
    public |= RefineCallOptions.__optional_keys__ | InpaintCallOptions.__optional_keys__
    public |= {name for call in calls.values() for name in inspect.signature(call).parameters}
    quoted = " ".join(re.findall(r"`([^`]+)`", prose(ROOT / "docs/python.md")))
    assert public - set(re.findall(r"\w+", quoted)) == {"self", "options"}


@each_page(MANUAL)
def test_the_constants_and_source_files_that_a_page_names_exist(page):
    folders = "hoifast", "engines", "kernels", "comfyui", "examples", "tools", "tests"
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    words = set(re.findall(r"\w+", " ".join(map(read, [*files, ROOT / "setup.py"]))))
    assert set(re.findall(r"`([A-Z]+(?:_[A-Z]+)+|[A-Z]{5,})`", prose(page))) - words <= OTHER_PROGRAMS_NAMES
    for name in set(re.findall(r"`([\w/]+\.py)`", prose(page))) - OTHER_PROGRAMS_NAMES:
        assert any(file.match(name) for file in files), name


def test_the_example_of_a_painter_runs_with_mini_in_place_of_its_models():
    (code,) = (code for _, code in FENCE.findall(read(ROOT / "docs/repair.md")) if "def painter" in code)
    for old, new in {
        '"my-checkpoint"': 'MINI / "generate"',
        '"photo.jpg"': 'ROOT / "examples/spare-arm.png"',
        "PoseCritic(), size=512": 'PoseCritic(MINI / "segmenter.onnx", MINI / "pose.onnx"), size=128',
        "partial(sd, ": "partial(partial(sd, num_inference_steps=4), ",
    }.items():
        assert old in code
        code = code.replace(old, new)
    exec(code, names := {"hoifast": hoifast, "MINI": MINI, "ROOT": ROOT})
    assert any(each.patch for attempt in names["repaired"].attempts for each in attempt.candidates)


@each_page([page for page in MANUAL if page.name not in STUDIES and any(examples(page))])
def test_the_examples_for_mini_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(page):
        if isinstance(example, str):
            exec(example, names)
            continue
        shortened = ["--steps", "2"] if example[0] == "sample" else []  # the folder keeps to them afterwards
        result = CliRunner().invoke(main, [*example, *shortened], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    for each in names.values():
        if isinstance(each, Pipeline):
            each.close()
