"""One epoch of RF-DETR Nano with rfdetr's trainer. With a second folder, export that run's checkpoint too."""

import json
import sys
from pathlib import Path

import offline
import torch

folder = offline.start()

from rfdetr import RFDETRNano  # noqa: E402

losses, backward = [], torch.Tensor.backward
torch.Tensor.backward = lambda loss, *args, **kwargs: losses.append(loss.item()) or backward(loss, *args, **kwargs)

torch.manual_seed(0)
sizes = {"resolution": offline.SIDE, "num_queries": 20, "num_select": 20, "group_detr": 2, "num_classes": 2}
model = RFDETRNano(pretrain_weights=None, device="cpu", **sizes)
options = {"batch_size": 2, "num_workers": 0, "multi_scale": False, "tensorboard": False, "use_ema": False, "seed": 0}
model.train(dataset_dir=str(folder), output_dir=str(folder / "run"), epochs=1, **options)
(folder / "losses.json").write_text(json.dumps(losses))

if len(sys.argv) > 2:
    checkpoint = Path(sys.argv[2], "run", "checkpoint_best_total.pth")
    trained = RFDETRNano(pretrain_weights=str(checkpoint), device="cpu", **sizes)
    exported = trained.export(output_dir=str(folder / "export"), verbose=False)
    offline.check_export(str(exported), torch.rand(1, 3, offline.SIDE, offline.SIDE), (1, 20, 4))
