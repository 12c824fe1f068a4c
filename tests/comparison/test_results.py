"""The CSV file, the table and the plots, from made-up rows."""

import csv
import io
import re
from dataclasses import replace

import pytest

from triton_deform.comparison import Row, files, plots, report

CASE = ("Test GPU", "Q=9,levels=3x3", "local", "op", "forward", "bf16")
ROWS = [
    Row(*CASE, "stock", "fp32", 4500.0, 4600.0, 30.25, 1.5e-06),
    Row(*CASE, "deformops", "half", 750.0, 3200.0, 20.0, 0.002),
    Row(*CASE, "dcnv4", "fp32", note="failed: OSError: a | b; c, d"),
    Row(*CASE, "triton_deform", "fp32", 1500.0, 1600.0, 10.5, 1e-06, 12.5, 10.5),
]


@pytest.fixture
def path(tmp_path):
    files.write(tmp_path / "rows.csv", ROWS)
    return tmp_path / "rows.csv"


def resaved(text, change=lambda line: line, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(map(change, csv.reader(io.StringIO(text))))
    return out.getvalue()


def test_the_csv_has_the_agreed_columns(path):
    header = "gpu,workload,pattern,interface,pass,dtype,impl,accumulate,gpu_us,wall_us,peak_mb,rel_error,"
    assert path.read_text().startswith(header)


SAVED = {
    "unchanged": lambda text: text,
    "BOM, CRLF and blank lines": lambda text: "\ufeff" + resaved(text) + ",,,\r\n\r\n",
    "semicolons": lambda text: resaved(text, delimiter=";"),
    "decimal commas": lambda text: resaved(text, delimiter=";").replace(".", ",").replace("e-06", "E-06"),
    "tabs and quotes": lambda text: resaved(text, delimiter="\t", quoting=csv.QUOTE_ALL),
    "reordered and extra columns": lambda text: resaved(text, lambda line: ["mine", *line[::-1], ""]),
    "a title and a restyled header": lambda text: "My run\n\n" + text.replace("gpu,workload", "GPU, Workload ", 1),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_after_a_spreadsheet_has_saved_it(name, path):
    path.write_bytes(SAVED[name](path.read_text()).encode())
    assert files.read(path) == ROWS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "lacks the columns gpu, workload"),
        (lambda text: text.replace("wall_us", "wall"), "lacks the columns wall_us$"),
        (lambda text: text.replace("host_us", "gpu_us"), "row 1 names the column gpu_us twice"),
        (lambda text: text.splitlines()[0], "only a header"),
        (lambda text: text.replace("750", "#REF!"), "row 3: gpu_us must be a number, got '#REF!'"),
        (lambda text: text.replace("750", "0"), "row 3: gpu_us must be positive"),
        (lambda text: text.replace("4500", '"4,500"'), "row 2: gpu_us .* no thousands separator"),
        (lambda text: resaved(text, delimiter=";").replace("4500", "4,500"), "row 2: gpu_us .* one decimal mark"),
        (lambda text: text.replace("forward", "fwd"), "row 2: pass must be one of forward, "),
        (lambda text: text.replace("stock", ""), "row 2: impl is empty"),
        (lambda text: text + "Test GPU,x", "row 6 has 2 cells"),
        (lambda text: text + text.splitlines()[1], "row 6: an earlier row already has stock"),
        (lambda text: text.replace("3x3", "3×3"), "not UTF-8"),
    ],
)
def test_a_damaged_file_gets_the_row_and_the_cause(change, message, path):
    path.write_bytes(change(path.read_text()).encode("cp1252"))
    with pytest.raises(ValueError, match=message):
        files.read(path)


@pytest.mark.parametrize("earlier", ["results.csv", "report.md", "op-local.png"])
def test_each_run_gets_a_folder_without_results(earlier, tmp_path):
    (tmp_path / earlier).write_text("earlier")
    assert [files.new_folder(tmp_path).name for _ in range(2)] == ["run-2", "run-3"]
    assert (tmp_path / earlier).read_text() == "earlier"


def test_the_table_has_both_passes_of_an_implementation_on_one_line():
    training = [replace(row, pass_="forward+backward", gpu_us=9000.0, rel_error=0.01) for row in ROWS[::3]]
    missing = dict.fromkeys(["deformops-softmax", "deformops-triton"], "not installed")
    text = report.render(ROWS + training, missing)
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[4:8]]
    assert lines == [
        ["triton_deform", "1.50", "", "10.5", "9.00", "", "10.5", "1e-02"],
        ["stock", "4.50", "3.00x", "30.2", "9.00", "1.00x", "30.2", "1e-02"],
        ["deformops *", "0.750", "0.50x", "20.0", "", "", "", "2e-03"],
        ["dcnv4", "failed", "", "", "", "", "", ""],
    ]
    assert "deformops-softmax, deformops-triton: not installed. To install:\n\n    pip install deformops" in text
    assert r"failed: OSError: a \| b" in text
    assert re.search(r"deformops \* +\| +3.20 \| +2.00x", text.partition("Eager wall time")[2])


def test_every_bar_has_its_name_and_its_figure(tmp_path):
    times, memory = plots.figure(ROWS).axes
    assert [label.get_text() for label in times.get_yticklabels()] == [
        "triton_deform",
        "dcnv4",
        "deformops (half sums)",
        "stock",
    ]
    assert [bar.get_width() for bar in times.patches] == [4500, 750, 0, 1500]
    assert [text.get_text() for text in times.texts] == ["4.50 ms (3.00×)", "0.750 ms (0.50×)", "failed", "1.50 ms"]
    assert [text.get_text() for text in memory.texts] == ["30.2 MB", "20.0 MB", "", "10.5 MB"]
    plots.plot([replace(row, workload=r"$\mine$", impl=f"{row.impl} 2") for row in ROWS], tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["op-local-bf16.png"]
