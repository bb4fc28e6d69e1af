from pathlib import Path

import pytest

import ssp3d
from ssp3d.inference.records import PredictionTable
from ssp3d.runtime.io import write_csv
from tests.inference.conftest import list_names, read_table

RECORD = {"confidence": 0.25, "doubtful": False, "cad": None}


def read_cells(directory):
    return [list(row.values()) for row in read_table(directory / "predictions.csv")]


def test_save_preserves_unrecognized_json_file(make_oracle, known_photo, tmp_path):
    (tmp_path / "a.stl.json").write_text("[1]")
    with pytest.raises(ssp3d.InputError, match=r"a\.stl\.json: exists"):
        make_oracle().reconstruct(known_photo).save(tmp_path / "a.stl")
    assert list_names(tmp_path) == ["a.stl.json"] and (tmp_path / "a.stl.json").read_text() == "[1]"


def test_write_csv_escapes_formulas_and_writes_byte_order_mark(tmp_path):
    write_csv(tmp_path / "t.csv", ["é"], [["=A1", "+b", "-c", "@d", -1.5, None]])
    expected = "\ufeffé\r\n'=A1,'+b,'-c,'@d,-1.5,\r\n"
    assert (tmp_path / "t.csv").read_bytes() == expected.encode()


@pytest.mark.parametrize(
    ("encoding", "delimiter"), [("utf-8", ","), ("utf-8-sig", ";"), ("utf-16", "\t")]
)
def test_table_preserves_rows_saved_by_spreadsheet(tmp_path, encoding, delimiter):
    rows = ["note|picture|shape|confidence", '"two\nlines"|é.png|é.glb|"0,5"', "|||", "done"]
    text = "\r\n".join(rows).replace("|", delimiter)
    (tmp_path / "predictions.csv").write_bytes(text.encode(encoding))
    table = PredictionTable(tmp_path)
    table.set_row(Path("b.png"), tmp_path / "b.glb", RECORD)
    table.flush()
    assert read_cells(tmp_path) == [
        ["two\nlines", "é.png", "é.glb", "0.5", ""],
        ["done", "", "", "", ""],
        ["", "b.png", "b.glb", "0.250", "no"],
    ]


def test_table_preserves_user_cells_written_during_command(tmp_path):
    table = PredictionTable(tmp_path)
    table.set_row(Path("a.png"), tmp_path / "a.glb", RECORD)
    table.flush()
    (tmp_path / "predictions.csv").write_text(
        "picture,shape,confidence,doubtful,+/-\n"
        "a.png,a.glb,0.250,no,=C2*100\n"
        'https://x//b.png,b.glb,"good, keep",no,+49 30 1234\n'
        "c.png,b.glb,0.1,no,- duplicate\n"
        "@total,,=SUM(C2:C4),,\n"
    )
    expected = read_cells(tmp_path)
    expected[0][2] = "0.750"
    table.set_row(Path("a.png"), tmp_path / "a.glb", RECORD | {"confidence": 0.75})
    table.flush()
    assert read_cells(tmp_path) == expected
    assert list(read_table(tmp_path / "predictions.csv")[0])[-1] == "+/-"


def test_table_rejects_legacy_code_page(tmp_path):
    (tmp_path / "predictions.csv").write_bytes(b"picture,shape,confidence\n\xe9.png,\xe9.glb,1\n")
    with pytest.raises(ssp3d.InputError, match=r"predictions\.csv: .*UTF-8"):
        PredictionTable(tmp_path).read_sources()
