"""Small stand-ins in the layouts of the real data sets. Each function writes under `root`, and returns the SOURCE.

A class is a colour under noise, so that a network can learn it and no two images are equal.
"""

import gzip
import io
import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

STL10_CLASSES = ["airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"]


def pixels(label, number, height=16, width=16):
    colour = np.random.default_rng(label).integers(0, 192, 3)
    return (colour + np.random.default_rng([label, number]).integers(0, 64, (height, width, 3))).astype(np.uint8)


def encode(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, file_format, **options)
    return buffer.getvalue()


def jpeg(label, number, height=16, width=16):
    return encode(pixels(label, number, height, width), "JPEG")


def write(root, files):
    for name, content in files.items():
        path = Path(root) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(root)


def tar_bytes(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, format=tarfile.GNU_FORMAT) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            data = content.encode() if isinstance(content, str) else content
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _stack(count, classes, side, first=0):
    """`count` images that cycle through the classes, and their labels."""
    labels = np.arange(count) % classes
    return np.stack([pixels(label, first + i, side, side) for i, label in enumerate(labels.tolist())]), labels


def class_folders(root, classes=("cat", "dog", "emu"), train=8, val=2, unlabelled=0, side=16):
    """`train` and `val` are images a class."""
    files = {
        f"unlabelled/u{i}.png": encode(pixels(i % len(classes), 20_000 + i, side, side)) for i in range(unlabelled)
    }
    for label, name in enumerate(classes):
        for split, count, first in ("train", train, 0), ("val", val, 10_000):
            files |= {f"{split}/{name}/{i}.png": encode(pixels(label, first + i, side, side)) for i in range(count)}
    return write(root, files)


def idx(root, train=60, test=20, gzipped=True):
    files = {}
    for split, count, first in ("train", train, 0), ("t10k", test, train):
        images, labels = _stack(count, 10, 28, first)
        for name, array in ("images-idx3", images[..., 0]), ("labels-idx1", labels.astype(np.uint8)):
            data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
            files[f"{split}-{name}-ubyte" + ".gz" * gzipped] = gzip.compress(data) if gzipped else data
    return write(root, files)


def stl10(root, train=40, test=10, unlabelled=20):
    """Each fold is half of `train`, which should be a multiple of 20."""
    files = {"class_names.txt": "\n".join(STL10_CLASSES) + "\n"}
    for split, count, first in ("train", train, 0), ("test", test, train), ("unlabeled", unlabelled, train + test):
        images, labels = _stack(count, 13 if split == "unlabeled" else 10, 96, first)
        files[f"{split}_X.bin"] = images.transpose(0, 3, 2, 1).tobytes()
        if split != "unlabeled":
            files[f"{split}_y.bin"] = (labels + 1).astype(np.uint8).tobytes()
    folds = ((np.arange(train // 2) + fold * train // 10) % train for fold in range(10))
    files["fold_indices.txt"] = "".join(" ".join(map(str, fold)) + " \n" for fold in folds)
    return write(Path(root) / "stl10_binary", files)


def cifar(root, classes=10, binary=True, train=100, test=20):
    """CIFAR-10 or, with `classes=100`, CIFAR-100. `train` must be a multiple of 5."""
    ten = classes == 10
    names = [f"thing_{classes - label}" for label in range(classes)]  # not in sorted order
    batches = {f"data_batch_{n}": train // 5 for n in range(1, 6)} if ten else {"train": train}
    batches["test_batch" if ten else "test"] = test
    files, first = {}, 0
    for name, count in batches.items():
        images, labels = _stack(count, classes, 32, first)
        first += count
        rows = images.transpose(0, 3, 1, 2).reshape(count, -1)
        if binary:
            coarse = [] if ten else [labels // 5]
            files[f"{name}.bin"] = np.column_stack([*coarse, labels, rows]).astype(np.uint8).tobytes()
        else:
            files[name] = pickle.dumps({"data": rows, "labels" if ten else "fine_labels": labels.tolist()}, 2)
    if binary:
        files["batches.meta.txt" if ten else "fine_label_names.txt"] = "\n".join(names) + "\n\n"
        return write(Path(root) / ("cifar-10-batches-bin" if ten else "cifar-100-binary"), files)
    files["batches.meta" if ten else "meta"] = pickle.dumps({"label_names" if ten else "fine_label_names": names}, 2)
    return write(Path(root) / ("cifar-10-batches-py" if ten else "cifar-100-python"), files)


def archive(folder, path):
    """The folder as a .tar.gz, as the small sets are published."""
    files = {f"{folder.name}/{file.name}": file.read_bytes() for file in sorted(folder.iterdir())}
    return write(path.parent, {path.name: tar_bytes(files, "w:gz")}) / path.name


def wnid(label):
    return f"n{1440764 + label:08d}"


def _imagenet_images(classes, train, val, side):
    """Training images by class and name, and validation images as (name, class, bytes)."""
    shape = side, side * 4 // 3
    training = {
        wnid(label): {f"{wnid(label)}_{i}.JPEG": jpeg(label, i, *shape) for i in range(train)}
        for label in range(classes)
    }
    validation = [
        (f"ILSVRC2012_val_{i + 1:08d}.JPEG", wnid(i % classes), jpeg(i % classes, train + i, *shape))
        for i in range(val * classes)
    ]
    return training, validation


def imagenet_tars(root, classes=3, train=4, val=2, side=24):
    from scipy.io import savemat

    training, validation = _imagenet_images(classes, train, val, side)
    ids = {name: classes - i for i, name in enumerate(training)}  # like the real ones, not in sorted order
    fields = "ILSVRC2012_ID", "WNID", "words", "gloss", "num_children"
    synsets = [(number, name, "words", "gloss", 0) for name, number in ids.items()] + [(classes + 1, "n0", "a", "b", 2)]
    meta = io.BytesIO()
    savemat(meta, {"synsets": np.array(synsets, [(field, object) for field in fields])[:, None]})
    devkit = {
        "ILSVRC2012_devkit_t12/data/meta.mat": meta.getvalue(),
        "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": "".join(
            f"{ids[label]}\n" for _, label, _ in validation
        ),
    }
    files = {
        "ILSVRC2012_img_train.tar": tar_bytes({f"{name}.tar": tar_bytes(images) for name, images in training.items()}),
        "ILSVRC2012_img_val.tar": tar_bytes({name: data for name, _, data in reversed(validation)}),
        "ILSVRC2012_devkit_t12.tar.gz": tar_bytes(devkit, "w:gz"),
    }
    return write(root, files)


def imagenet_folders(root, classes=3, train=4, val=2, side=24):
    training, validation = _imagenet_images(classes, train, val, side)
    files = {f"train/{label}/{name}": data for label, images in training.items() for name, data in images.items()}
    return write(root, files | {f"val/{label}/{name}": data for name, label, data in validation})


def imagenet_kaggle(root, classes=3, train=4, val=2, side=24):
    training, validation = _imagenet_images(classes, train, val, side)
    files = {"ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_00000001.JPEG": jpeg(0, 99_999)}
    for label, images in training.items():
        files |= {f"ILSVRC/Data/CLS-LOC/train/{label}/{name}": data for name, data in images.items()}
    solution = "ImageId,PredictionString\n"
    for name, label, data in validation:
        stem = Path(name).stem
        files[f"ILSVRC/Data/CLS-LOC/val/{name}"] = data
        files[f"ILSVRC/Annotations/CLS-LOC/val/{stem}.xml"] = (
            f"<annotation><object><name>{label}</name></object></annotation>"
        )
        solution += f"{stem},{label} 1 2 3 4 {label} 5 6 7 8 \n"
    return write(root, files | {"LOC_val_solution.csv": solution})


def imagenet_list(path, classes=3, each=1):
    """A label list like the standard 1% and 10% ones, for the ImageNet stand-ins."""
    path.write_text("".join(f"{wnid(label)}_{i}.JPEG\n" for label in range(classes) for i in range(each)))
    return path


def tiny_imagenet(root, classes=3, train=4, val=2):
    files = {"test/images/test_0.JPEG": jpeg(0, 99_999, 64, 64)}
    for label in range(classes):
        name = wnid(label)
        files |= {f"train/{name}/images/{name}_{i}.JPEG": jpeg(label, i, 64, 64) for i in range(train)}
        files[f"train/{name}/{name}_boxes.txt"] = ""
    files |= {f"val/images/val_{i}.JPEG": jpeg(i % classes, train + i, 64, 64) for i in range(val * classes)}
    notes = "".join(f"val_{i}.JPEG\t{wnid(i % classes)}\t0\t0\t63\t63\n" for i in range(val * classes))
    return write(root, files | {"val/val_annotations.txt": notes})


def webdataset_shards(root, classes=4, each=16, val=2, image_field="jpg", label_field="cls"):
    """Shards as other tools write them, with one class a shard. A `label_field` of None puts it in the JSON."""

    def sample(label, number):
        key = f"{wnid(label)}_{number}"
        fields = {image_field: jpeg(label, number), "json": json.dumps({"label": label, "filename": f"{key}.JPEG"})}
        fields |= {label_field: str(label)} if label_field else {}
        return {f"{key}.{field}": content for field, content in fields.items()}

    def shard(samples):
        return tar_bytes({name: content for pair in samples for name, content in sample(*pair).items()})

    files = {f"set-train-{label:04d}.tar": shard((label, i) for i in range(each)) for label in range(classes)}
    if val:
        files["set-validation-00.tar"] = shard((label, each + i) for label in range(classes) for i in range(val))
    return write(root, files)


def parquet(root, classes=("zebra", "ant", "moth"), train=12, test=6, image_column="image", label_column="label"):
    import pyarrow
    import pyarrow.parquet

    features = {image_column: {"_type": "Image"}, label_column: {"names": list(classes), "_type": "ClassLabel"}}
    (Path(root) / "data").mkdir(parents=True)
    for split, count, first in ("train", train, 0), ("test", test, train):
        images, labels = _stack(count, len(classes), 16, first)
        cells = [{"bytes": encode(image), "path": f"{split}_{i}.png"} for i, image in enumerate(images)]
        table = pyarrow.table({image_column: cells, label_column: labels})
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        pyarrow.parquet.write_table(table, Path(root) / f"data/{split}-00000-of-00001.parquet")
    return Path(root)
