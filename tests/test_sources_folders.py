"""People's own folders."""

import os

import pytest

from pivotalign_scale.errors import UserError
from tests import standins
from tests.prepared import labels_by_name, prepared


def prepared_from(tmp_path, names, **texts):
    images = {name: standins.jpeg(0, i) for i, name in enumerate(names)}
    tables = {name.replace("_", "/") + ".csv": text for name, text in texts.items()}
    return prepared(standins.write(tmp_path / "in", images | tables), tmp_path / "out")


# The pool's labels, the evaluation set's, and images that belong in neither.
LAYOUTS = {
    "splits": (
        {"train/a/1.jpg": "a", "train/b/1.jpg": "b", "train/b/deep/2.jpg": "b", "unlabeled/x/test/1.jpg": None},
        {"val/b/1.jpg": "b"},
        ["test/a/1.jpg", "extra/1.jpg", "preview.jpg"],
    ),
    "test_only": ({"Train/Cat/1.JPG": "Cat", "Train/dog/1.jpg": "dog"}, {"TEST/cat/1.jpg": "Cat"}, []),
    "unlabelled_val": ({"train/a/1.jpg": "a"}, {"test/a/1.jpg": "a"}, ["val/1.jpg"]),
    "unlabelled_in_train": ({"train/a/1.jpg": "a", "train/Unlabelled/1.jpg": None, "train/2.jpg": None}, {}, []),
    "wrapped": ({"set/v1/train/a/1.jpg": "a"}, {"set/v1/valid/a/1.jpg": "a"}, ["docs/figure.png"]),
    "bare": ({"a/1.jpg": "a", "b/1.jpg": "b", "unlabelled/1.jpg": None, "loose.jpg": None}, {}, []),
    "bare_wrapped": ({"labelled/a/1.jpg": "a", "labelled/b/1.jpg": "b", "unlabelled/1.jpg": None}, {}, []),
    "vehicles": ({"bus/1.jpg": "bus", "train/1.jpg": "train"}, {}, []),
    "flat": ({"1.jpg": None, "2.jpg": None}, {}, []),
    "unlabelled_pool": ({"train/1.jpg": None}, {"val/a/1.jpg": "a", "val/b/1.jpg": "b"}, []),
    "odd_names": (
        {"größe 1.5/a.1.jpg": "größe 1.5", "größe 1.5/a.2.jpg": "größe 1.5", "猫/" + os.fsdecode(b"\xff.jpg"): "猫"},
        {},
        ["__MACOSX/猫/1.jpg", "猫/._1.jpg", "猫/.ipynb_checkpoints/1.jpg", ".DS_Store"],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folder_layouts(tmp_path, layout):
    pool, evaluation, unused = LAYOUTS[layout]
    dataset = prepared_from(tmp_path, [*pool, *evaluation, *unused])
    assert labels_by_name(dataset) == pool
    assert (labels_by_name(dataset, "evaluation") if dataset.evaluation else {}) == evaluation


def test_labels_csv_labels_images_whatever_their_folder(tmp_path):
    names = ["2023/1.jpg", "2024/1.jpg", "2024/2.jpg", "2024/3.jpg", "2024/4.jpg"]
    dataset = prepared_from(
        tmp_path, names, Labels="Path;Label\r\n2023\\1.jpg;cat\r\n2024/1.jpg;dog\r\n2.jpg;Cat\r\n3.jpg;\r\n"
    )
    assert labels_by_name(dataset) == dict(zip(names, ["cat", "dog", "cat", None, None], strict=True))


def test_labels_csv_adds_to_class_folders(tmp_path):
    dataset = prepared_from(
        tmp_path, ["train/a/1.jpg", "train/b/1.jpg", "unlabelled/2.jpg", "val/b/1.jpg"], labels="2.jpg,A"
    )
    assert labels_by_name(dataset) == {"train/a/1.jpg": "a", "train/b/1.jpg": "b", "unlabelled/2.jpg": "a"}
    assert labels_by_name(dataset, "evaluation") == {"val/b/1.jpg": "b"}


def test_each_split_may_have_its_own_labels_csv(tmp_path):
    dataset = prepared_from(
        tmp_path, ["train/1.jpg", "train/2.jpg", "val/1.jpg"], train_labels="1.jpg,a\n2.jpg,b", val_labels="1.jpg,b"
    )
    assert labels_by_name(dataset) == {"train/1.jpg": "a", "train/2.jpg": "b"}
    assert labels_by_name(dataset, "evaluation") == {"val/1.jpg": "b"}


@pytest.mark.parametrize(
    ("names", "table", "message"),
    [
        (["train/a/1.jpg", "val/b/1.jpg"], None, "val/b/1.jpg is of class 'b', which has no training image"),
        (["train/a/1.jpg", "train/b/notes.txt"], None, "class 'b' has no labelled image"),
        (["train/a/1.jpg", "val/a/1.jpg", "val/2.jpg"], None, "2.jpg is an evaluation image with no class"),
        (["a/train/1.jpg", "a/test/1.jpg", "b/train/1.jpg", "b/test/1.jpg"], None, "Both a and b hold a train/"),
        (["a/1.jpg", "b/2.jpg"], "1.jpg,b", "line 1: 1.jpg is labelled 'b', but lies in the class folder 'a'"),
        (["1.jpg"], "1.jpg,a\n2.jpg,b", "line 2: no image is called '2.jpg'"),
        (["1.jpg"], "1.jpg", "no label column"),
    ],
)
def test_mistakes_are_named(tmp_path, names, table, message):
    with pytest.raises(UserError, match=message):
        prepared_from(tmp_path, names, **{"labels": table} if table else {})
