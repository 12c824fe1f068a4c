"""What the trainers' scripts share: no network, and a small COCO data set of generated rectangles.

`start` switches off the hosts' telemetry, update checks and downloads, so it comes before any host.
"""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw

SIDE, CLASSES = 128, ("red", "green")


def environment(folder):
    """The variables that keep the hosts offline, and their settings in `folder`."""
    switches = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return switches | {"NO_ALBUMENTATIONS_UPDATE": "1", "YOLO_CONFIG_DIR": str(folder), "RF_HOME": str(folder)}


def switch_off_network(folder):
    os.environ.update(environment(folder))
    settings = Path(folder, "Ultralytics")
    settings.mkdir(parents=True, exist_ok=True)
    # ultralytics downloads this font unless it is there.
    shutil.copy(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), settings / "Arial.ttf")

    def refuse(event, arguments):
        if event == "socket.getaddrinfo" or (event == "socket.connect" and not isinstance(arguments[1], str)):
            raise SystemExit(f"the trainer tried to use the network: {event}")

    sys.addaudithook(refuse)


def write_images(folder, count):
    """Writes the images, with COCO's annotations and YOLO's labels beside them."""
    folder.mkdir(parents=True, exist_ok=True)
    generator, images, annotations = random.Random(count), [], []
    for index in range(count):
        image, lines = Image.new("RGB", (SIDE, SIDE)), []
        image.putdata([(generator.randrange(90),) * 3 for _ in range(SIDE * SIDE)])
        for label, colour in enumerate(CLASSES):
            x, y, width, height = (generator.randrange(20, SIDE // 2) for _ in range(4))
            ImageDraw.Draw(image).rectangle((x, y, x + width, y + height), fill=colour)
            box = {"bbox": [x, y, width, height], "area": width * height, "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": index, "category_id": label + 1, **box})
            lines.append(
                " ".join(map(str, [label, *(size / SIDE for size in (x + width / 2, y + height / 2, width, height))]))
            )
        image.save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text("\n".join(lines))
        images.append({"id": index, "file_name": f"{index}.png", "width": SIDE, "height": SIDE})
    categories = [{"id": label + 1, "name": name, "supercategory": "shape"} for label, name in enumerate(CLASSES)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "_annotations.coco.json").write_text(json.dumps(coco))


def start():
    """The folder of this run, which is the script's first argument, with the data in it."""
    folder = Path(sys.argv[1]).absolute()
    switch_off_network(folder)
    write_images(folder / "train", 8)
    write_images(folder / "valid", 2)
    return folder


def check_export(model_path, image, expected):
    import numpy
    import onnxruntime

    session = onnxruntime.InferenceSession(model_path)
    outputs = session.run(None, {session.get_inputs()[0].name: image.numpy()})
    assert all(numpy.isfinite(output).all() for output in outputs)
    assert outputs[0].shape == expected
    assert "triton_deform" not in sys.modules
