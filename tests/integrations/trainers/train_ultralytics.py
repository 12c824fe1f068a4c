"""One epoch of a small RT-DETR with ultralytics' trainer. With a second folder, export that run's checkpoint too."""

import json
import sys
from pathlib import Path

import offline
import torch

folder = offline.start()

from ultralytics import RTDETR, settings  # noqa: E402

settings.update(sync=False)
layers = [[-1, 1, "Conv", [32, 3, 2]] for _ in range(5)]
head = [[[2, 3, 4], 1, "RTDETRDecoder", ["nc", 64, 30, 4, 4, 2, 64]]]
(folder / "rtdetr-small.yaml").write_text(json.dumps({"nc": 2, "backbone": layers, "head": head}))
data = {"path": str(folder), "train": "train", "val": "valid", "names": offline.CLASSES}
(folder / "data.yaml").write_text(json.dumps(data))

model, losses = RTDETR(str(folder / "rtdetr-small.yaml")), []
model.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.item()))
options = {"batch": 2, "nbs": 2, "workers": 0, "device": "cpu", "amp": False, "plots": False, "pretrained": False}
options |= {"optimizer": "SGD", "lr0": 0.01, "warmup_epochs": 0}
model.train(data=str(folder / "data.yaml"), epochs=1, imgsz=offline.SIDE, project=str(folder), name="run", **options)
(folder / "losses.json").write_text(json.dumps(losses))

if len(sys.argv) > 2:
    exported = RTDETR(Path(sys.argv[2], "run", "weights", "last.pt")).export(format="onnx", simplify=False)
    offline.check_export(exported, torch.rand(1, 3, offline.SIDE, offline.SIDE), (1, 30, 6))
