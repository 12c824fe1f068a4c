import csv
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench import train_bev, train_detector
from bench.training import shape_images
from bench.training.backends import backend_named
from bench.training.camera_scenes import camera_matrices
from triton_deform.cpu.plan import TorchPlan
from triton_deform.models import BevEncoder, BevFrame, BevGrid, Detections, Detector, set_loss
from triton_deform.models.boxes import corners


def read(path):
    assert path.with_suffix(".png").stat().st_size > 0
    with path.open() as file:
        return list(csv.DictReader(file))


def test_importing_the_package_leaves_the_models_out():
    code = "import sys, triton_deform; sys.exit(bool({'triton_deform.models', 'timm', 'scipy'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_generated_boxes_fit_their_shapes():
    images, targets = shape_images.generate(40, torch.Generator().manual_seed(0))
    alone = [(image, target) for image, target in zip(images, targets, strict=True) if len(target.labels) == 1]
    assert len(alone) > 3
    for image, target in alone:
        y, x = (image.mean(0) > 0.4).nonzero().T
        drawn = torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1])
        assert (drawn - corners(target.boxes[0]) * shape_images.SIDE).abs().max() < 3  # A triangle's tip is thin.


@pytest.mark.parametrize(("shift", "relabel", "expected"), [(0, 0, 1), (64, 0, 0), (0, 1, 0)])
def test_average_precision_needs_the_right_box_and_class(shift, relabel, expected):
    _, targets = shape_images.generate(8, torch.Generator().manual_seed(0))
    found = [
        Detections(torch.ones(len(labels)), (labels + relabel) % 3, corners(boxes) * shape_images.SIDE + shift, labels)
        for labels, boxes in targets
    ]
    assert shape_images.average_precision(found, targets) == pytest.approx({"AP50": expected, "AP": expected})


@pytest.mark.parametrize(("backend", "count"), [("torch", 4), ("reference", 0)])
def test_the_reference_backend_bypasses_both_passes(backend, count):
    with (
        mock.patch.object(TorchPlan, "forward", autospec=True, side_effect=TorchPlan.forward) as forward,
        mock.patch.object(TorchPlan, "backward", autospec=True, side_effect=TorchPlan.backward) as backward,
        backend_named(backend) as chosen,
    ):
        Detector(train_detector.small("deformable", chosen))(torch.randn(2, 3, 32, 32)).final.scores().sum().backward()
    assert (forward.call_count, backward.call_count) == (count, count)


@pytest.mark.parametrize("script", [train_detector, train_bev], ids=["detector", "bev"])
def test_the_fast_path_and_the_reference_learn_alike(script, tmp_path, monkeypatch):
    monkeypatch.setattr(train_detector, "HELD_OUT", 8)
    monkeypatch.setattr(train_bev, "HELD_OUT_FRAMES", 1)
    arguments = "--backend torch reference --steps 12 --evaluate-every 6 --batch 4 --device cpu --out"
    script.main([*arguments.split(), str(tmp_path / "run.csv")])
    early, late, *through_reference = (float(row["loss"]) for row in read(tmp_path / "run.csv"))
    assert late < early
    assert [early, late] == pytest.approx(through_reference, rel=0.02)


def test_the_detector_trains_under_torchrun(tmp_path):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m bench.train_detector"
    arguments = f"{launch} --variant dn --steps 3 --batch 1 --device cpu".split()
    files = ["--out", tmp_path / "run.csv", "--picture", tmp_path / "picture.png"]
    subprocess.run([sys.executable, *arguments, *files], check=True, cwd=Path(__file__).parents[2], timeout=300)
    assert [(row["model"], row["step"]) for row in read(tmp_path / "run.csv")] == [("dn", "3")]
    assert (tmp_path / "picture.png").stat().st_size > 0


def detector_loss(backend, device):
    config = replace(train_detector.small("dn", backend), num_queries=3, levels=1, decoder_layers=1, heads=2, points=2)
    model, (images, targets) = Detector(config), shape_images.generate(1, torch.Generator().manual_seed(0))
    return model, lambda: sum(set_loss(model(images[..., ::2, ::2].to(device), targets=targets), targets).values())


def bev_loss(backend, device):
    model = BevEncoder(BevGrid(4, 5, 2.0, (0.5, 1.5)), width=8, levels=1, heads=2, layers=1, backend=backend).eval()
    features, cameras = [torch.randn(1, 6, 8, 3, 5, device=device)], camera_matrices()[None].to(device)
    pose, history = torch.randn(2, 1, 3, device=device), torch.randn(1, 20, 8, device=device)
    return model, lambda: model(features, cameras, pose[1], BevFrame(history, pose[0])).bev[..., 0].square().sum()


@pytest.mark.parametrize("build", [detector_loss, bev_loss])
def test_the_triton_kernels_give_a_model_the_same_gradients(build, shake):
    pytest.importorskip("triton")
    device, gradients = "cuda" if torch.cuda.is_available() else "cpu", []
    for backend in ("triton", "torch"):
        torch.manual_seed(0)
        model, loss = build(backend, device)
        parameters = list(shake(model).to(device).parameters())
        with torch.backends.cudnn.flags(enabled=False):  # Its TF32 would round the convolutions' gradients.
            gradients.append(torch.cat([each.flatten() for each in torch.autograd.grad(loss(), parameters)]))
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[1].norm()
