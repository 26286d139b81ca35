import pytest
from PIL import Image

from hoifast import InputError
from hoifast.evaluation.detections import Detections
from hoifast.evaluation.folders import open_set, open_sets
from hoifast.evaluation.groups import form_groups
from hoifast.evaluation.interactions import HICO, IN_SPLIT, Interaction, choose, recognise
from hoifast.loading.bundle import bundle_of

CLEAN = 'verb,object,prompt\nride,horse,\njuggle,piña,"a clown, juggling; outdoors"\n'


def pictures(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(folder / name, "PNG")
    return folder


def test_the_default_is_the_three_splits_with_each_category_once():
    assert len(choose()) == 91 + 46 + 10 - 6
    assert len(choose(names=bundle_of("mini").categories)) == 6
    assert choose(["human-human"], ["hug person", "Hug:person"]) == IN_SPLIT["human-human"]


def test_every_category_is_recognised_by_its_folder_and_its_prompt():
    assert all(recognise(each.name) == recognise(each.prompt) == each for each in HICO)


def test_a_verb_may_be_inflected():
    names = [
        "riding:horse",
        "riding_a_horse",
        "ride:a horse",
        "rides:horse",
        "juggling:pineapple",
        "bring:cake",
        "tosses:coin",
    ]
    horse, *own = choose(names=names)
    assert horse == recognise("ride_horse")
    assert [each.prompt.split()[5] for each in own] == ["juggling", "bringing", "tossing"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("prompt", "caption").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        f"sep=,\n{CLEAN}".encode(),
        f"My categories; June, 2026\n\n{CLEAN}{CLEAN.splitlines()[0]}".encode(),
        b"\n" + CLEAN.replace("\n", "\r").encode() + b",,\r",
        ' Object ;VERB;Prompt;\nhorse;Ride\n piña ;juggle;"a clown, juggling; outdoors";'.encode(),
        "verb\tobject\tprompt\nride\thorse\t\njuggle\tpiña\ta clown, juggling; outdoors\n".encode(),
    ],
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, content):
    (tmp_path / "own.csv").write_bytes(content)
    own = Interaction("juggle", "piña", "a clown, juggling; outdoors")
    assert choose(file=tmp_path / "own.csv") == [recognise("ride_horse"), own]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (b"ride,horse\n", "no column 'verb'"),
        (b"verb,object\n", "no categories"),
        (b"verb,object\n\nride,\n", "line 3 .* no object"),
        (b"verb,object\nride,..\n", "line 2 .* needs a verb and an object"),
        (CLEAN.replace('"', "").encode(), "line 3 .* more cells"),
        (b'verb,object,prompt\nride,horse,"open\nhold,cup,x\n', "not a CSV file"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "own.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        choose(file=tmp_path / "own.csv")


def test_categories_come_from_metadata_folders_or_file_names(tmp_path):
    named = {
        "Sit at dining-table/more/1.JPG": "sit_at_dining_table",
        "a-photo-of-a-person-riding-a-horse-5.png": "ride_horse",
        "ride_horse/2.webp": "juggle_pineapple",
        "x.png": "board_airplane",
        "y.png": "",
    }
    pictures(
        tmp_path, *named, "mask.png", "._y.png", "y.explain.png", ".ipynb_checkpoints/y.png", "notes.txt"
    )
    (tmp_path / "samples.json").write_text('{"samples": []}')  # another program's
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "metadata.csv").write_text(
        "file_name,verb,object,hoi_id,mask\nride_horse\\2.webp,juggle,pineapple\n./x.png,,,1,mask.png\n"
    )
    assert {entry.name: entry.category_name for entry in open_set(tmp_path).entries} == named


@pytest.mark.parametrize(("name", "cause"), [("../x.png", "leaves"), ("z.png", "no picture")])
def test_metadata_names_only_the_folders_pictures(tmp_path, name, cause):
    folder = pictures(tmp_path, "x.png", "set/y.png") / "set"
    (folder / "metadata.csv").write_text(f"file_name,mask\ny.png,{name}\n")
    with pytest.raises(InputError, match=f"line 2 .*{cause}"):
        open_set(folder)


def test_sets_of_one_name_are_told_apart(tmp_path):
    pictures(tmp_path, "a/out/1.png", "b/out/1.png", "c/1.png")
    assert [each.name for each in open_sets(["a/out", "b/out", "c"])[0]] == ["a/out", "b/out", "c"]


def test_a_split_is_reported_if_most_of_it_is_there(tmp_path):
    animals = [f"{each.name}/1.png" for each in IN_SPLIT["human-animal"][1:]]
    animal, other = form_groups([open_set(pictures(tmp_path, *animals, "hug_person/1.png"))])
    assert (animal.name, len(animal.members), len(animal.candidates)) == ("human-animal", 90, 91)
    assert (other.name, other.members) == ("other", [recognise("hug_person")])


def test_metadata_that_contradicts_itself_or_the_folders_is_refused(tmp_path):
    pictures(tmp_path, "ride_horse/1.png")
    for lines, cause in (
        ("ride_horse/1.png,140\n./ride_horse/1.png,141", "line 3 .* otherwise on line 2"),
        ("ride_horse/1.png,139", "count from 1"),
        ("ride_horse/1.png,140\nride_horse/2.png,140", "1 of the 2 lines .* no such picture"),
    ):
        (tmp_path / "metadata.csv").write_text(f"file_name,hoi_id\n{lines}")
        with pytest.raises(InputError, match=cause):
            open_set(tmp_path)


def test_a_deleted_pictures_line_is_counted_and_its_mask_is_no_image(tmp_path):
    pictures(tmp_path, *(f"{k}.png" for k in range(1, 30)), "mask.png")
    lines = ["0.png,mask.png", *(f"{k}.png," for k in (1, *range(1, 30)))]
    (tmp_path / "metadata.csv").write_text("\n".join(["file_name,mask", *lines]))
    images = open_set(tmp_path)
    assert len(images.entries) == 29 and "1 of the 31 lines" in images.notes[0]


def hoif(folder, header, *lines):
    images = open_set(folder)
    (folder / "found.csv").write_text("\n".join([f"file_name,{header},score", *lines]))
    (detections := Detections([images])).read_csv(folder / "found.csv", folder)
    return list(detections.values(images, images.entries)["hoif"]), detections.notes


@pytest.mark.parametrize(
    ("header", "line", "cause"),
    [
        ("hoi_id", "ride_horse/2.png,140,0.5", "no such picture .*line 2"),
        ("hoi_id", "ride_horse/1.png,0,0.5", "line 2 .*1 to 600"),
        ("hoi_id", "ride_horse/1.png,140,55", "0 to 1 .*line 2"),
        ("hoi_id", "ride_horse/1.png,139,0.5", "count from 1"),
        ("verb,object", "ride_horse/1.png,77,19,0.9", "has its verb .*77 19"),
        ("verb,object", "ride_horse/1.png,ride,steed,0.9", "has its object .*ride steed"),
        ("verb,object", "", "no detections"),
    ],
)
def test_detections_that_would_count_as_none_are_refused(tmp_path, header, line, cause):
    with pytest.raises(InputError, match=cause):
        hoif(pictures(tmp_path, "ride_horse/1.png"), header, line)


def test_detections_may_inflect_verbs_and_use_pascal_vocs_names(tmp_path):
    written = {
        "ride_horse": "rides,horse",
        "ride_motorcycle": "riding,motorbike",
        "sit_at_dining_table": "sits at,diningtable",
        "watch_tv": "watch,tvmonitor",
    }
    pictures(tmp_path, *(f"{name}/1.png" for name in written))
    lines = [f"{name}/1.png,{words},0.9" for name, words in written.items()]
    assert hoif(tmp_path, "verb,object", *lines) == ([0.9] * 4, [])
    scores, (note,) = hoif(tmp_path, "verb,object", *lines * 5, "watch_tv/1.png,watch,telly,1")
    assert scores == [0.9] * 4 and "1 of the 21 detections" in note and "watch telly" in note


@pytest.mark.parametrize(("saved", "written"), [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_an_accent_in_a_file_name_matches_in_either_of_its_forms(tmp_path, saved, written):
    pictures(tmp_path, f"{saved}.png")
    (tmp_path / "metadata.csv").write_text(f"file_name,hoi_id\n{written}.png,140")
    assert hoif(tmp_path, "hoi_id", f"{written}.png,140,0.5") == ([0.5], [])
