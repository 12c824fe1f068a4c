"""One epoch of a small DINO from mmdet's own config, with mmengine's runner."""

import json
from pathlib import Path

import offline

folder = offline.start()

import mmdet  # noqa: E402
from mmengine import Config  # noqa: E402
from mmengine.hooks import Hook  # noqa: E402
from mmengine.runner import Runner  # noqa: E402


class Losses(Hook):
    values = []  # noqa: RUF012

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.values.append(outputs["loss"].item())


config = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs/dino/dino-4scale_r50_8xb2-12e_coco.py")
steps = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations"}, {"type": "PackDetInputs"}]
data = {"data_root": str(folder / "train"), "ann_file": "_annotations.coco.json", "data_prefix": {"img": ""}}
data |= {"metainfo": {"classes": offline.CLASSES}, "pipeline": steps}
config.merge_from_dict(
    {
        "work_dir": str(folder / "run"),
        "randomness.seed": 0,
        "model.backbone": {"depth": 18, "init_cfg": None},
        "model.neck.in_channels": [128, 256, 512],
        "model.num_queries": 20,
        "model.encoder.num_layers": 1,
        "model.decoder.num_layers": 2,
        "model.bbox_head.num_classes": 2,
        "train_dataloader": {"num_workers": 0, "persistent_workers": False, "dataset": data},
        "train_cfg.max_epochs": 1,
        "default_hooks.checkpoint.save_optimizer": False,
    }
)
config.val_cfg = config.val_dataloader = config.val_evaluator = None
runner = Runner.from_cfg(config)
runner.register_hook(Losses())
runner.train()
(folder / "losses.json").write_text(json.dumps(Losses.values))
