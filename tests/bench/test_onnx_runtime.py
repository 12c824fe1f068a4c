"""`python -m bench.onnx_runtime`."""

import pytest

from bench import onnx_runtime


@pytest.mark.slow
def test_a_row_compares_equal_graphs(capsys):
    for package in ("transformers", "onnxruntime", "onnxscript"):
        pytest.importorskip(package)
    onnx_runtime.main(["--layers", "d-fine", "--exporter", "tracing", "--rounds", "1"])
    name, *figures, error = capsys.readouterr().out.splitlines()[-1].strip("| ").split("|")
    assert name.strip() == "d-fine" and min(map(float, figures)) > 0 and float(error) < 1e-5
