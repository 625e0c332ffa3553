"""`convert` keeps the rows and their order, and writes all or nothing."""

import gzip

import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from helpers import FLIGHTS, GD, cli

import snowglm
from snowglm.pipeline.commands import convert as converting
from snowglm.pipeline.storage import Location


def convert(sources, output, **options):
    return converting.convert(sources, Location.of(output), **options)


def weights(source, **data):
    data = {"label": "y", "numeric": ["x"], **data, "train": source}
    return snowglm.train({"data": data, "learner": GD}).weights


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_mixed_inputs_train_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(converting, "SHARD_BYTES", 1)
    table, inputs = pq.read_table(FLIGHTS["test"]), tmp_path / "in"
    inputs.mkdir()
    for number in range(12):
        some = table.slice(number * 200, 200)
        pyarrow.csv.write_csv(some, inputs / f"{number}.csv")
    (inputs / "12.csv.gz").write_bytes(gzip.compress((inputs / "0.csv").read_bytes()))
    pyarrow.feather.write_feather(table.slice(2400, 400), inputs / "13.arrow")
    pq.write_table(table.slice(2800), inputs / "14.parquet")
    record = convert(inputs, tmp_path / "out")
    assert (record["rows"], len(record["files"])) == (3400, 15)
    assert weights(tmp_path / "out", **FLIGHTS).equals(weights(inputs, **FLIGHTS))


@pytest.mark.parametrize("prefixes", [("", ""), ("a/", "b/")])
def test_folder_values_stay_text_or_numbers(tmp_path, prefixes):
    write(tmp_path / f"in/{prefixes[0]}day=10/shop=a%2Fb/rows.csv", "x,y\n1,2\n3,5\n")
    write(tmp_path / f"in/{prefixes[1]}day=04/shop=007/rows.csv", "x,y\n2,1\n0.5,7\n")
    convert(tmp_path / "in", tmp_path / "out")
    for roles in {"categorical": ["day", "shop"]}, {"numeric": ["x", "day"]}:
        assert weights(tmp_path / "out", **roles).equals(weights(tmp_path / "in", **roles))
    assert len(pq.read_table(tmp_path / "out")) == 4


def test_the_command_takes_a_format_and_target_ids(tmp_path):
    write(tmp_path / "rows.txt", "1(0.5), 20, 31(-2):\n2(3), 20:\n")
    cli("convert", "rows.txt", "-o", "out", "--format", "snow", "--target-ids", 1, 2, cwd=tmp_path)
    assert pq.read_table(tmp_path / "out").to_pydict() == {
        "targets": [[1], [2]],
        "labels": [[0.5], [3.0]],
        "features": [[20, 31], [20]],
        "values": [[1.0, -2.0], [1.0]],
    }


def test_text_files_share_one_schema(tmp_path):
    write(tmp_path / "in/1.csv", "code,x\n7,1\n")
    write(tmp_path / "in/2.csv", "x,code,note\n2.5,007,hello\n")
    convert(tmp_path / "in", tmp_path / "out")
    expected = {"code": ["7", "007"], "x": [1.0, 2.5], "note": [None, "hello"]}
    assert pq.read_table(tmp_path / "out").equals(pa.table(expected))


def test_types_that_widen_after_shards_were_written(tmp_path, monkeypatch):
    monkeypatch.setattr(converting, "SHARD_BYTES", 1)
    codes = ["7", "8", "9", "10", "11", "12", "007"]
    for number, code in enumerate(codes):
        write(tmp_path / f"in/{number}.csv", f"code\n{code}\n")
    assert convert(tmp_path / "in", tmp_path / "out")["rows"] == 7
    assert pq.read_table(tmp_path / "out").to_pydict() == {"code": codes}


def test_a_finished_folder_is_replaced_only_when_asked(tmp_path):
    first, second = write(tmp_path / "a=1/1.csv", "x\n1\n"), write(tmp_path / "2.csv", "x\n2\n")
    out = tmp_path / "out"
    convert(first, out)
    before = contents(out)
    assert convert(first, out)["rows"] == 1
    with pytest.raises(snowglm.SnowglmError, match="--overwrite"):
        convert(second, out)
    with pytest.raises(snowglm.SnowglmError, match="line 3"):
        convert([second, write(tmp_path / "3.csv", "x,y\n1,2\n1,2,3\n")], out, overwrite=True)
    assert contents(out) == before
    convert(second, out, overwrite=True)
    assert sorted(path.name for path in out.iterdir()) == ["_converted.json", "part-00000.parquet"]
    assert pq.read_table(out).to_pydict() == {"x": [2]}


def test_other_files_and_inputs_are_never_touched(tmp_path):
    rows = write(tmp_path / "in/rows.csv", "x,y\n1,2\n")
    write(tmp_path / "mine/part-00000.parquet", "mine")
    before = contents(tmp_path)
    for source, output, message in [
        (rows, "mine", "did not write"),
        (rows, "in", "overlaps"),
        (rows.parent, "in/out", "overlaps"),
        (tmp_path / "*/*", "out", "overlaps"),
        (rows, "mine/part-00000.parquet", "is a file"),
    ]:
        with pytest.raises(snowglm.SnowglmError, match=message):
            convert(source, tmp_path / output, overwrite=True)
    assert contents(tmp_path) == before


def test_no_rows_leave_no_folder(tmp_path):
    with pytest.raises(snowglm.SnowglmError, match="no rows"):
        convert(write(tmp_path / "empty.csv", "x,y\n"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_half_a_swap_is_not_trained_on_and_a_rerun_completes_it(tmp_path, monkeypatch):
    for day in 1, 2:
        write(tmp_path / f"in/day={day}/rows.csv", f"x,y\n1,{day}\n2,5\n")
    move = Location.move_to

    def stop_at_the_second(self, destination):
        if "day=2" in destination.path:
            raise KeyboardInterrupt
        move(self, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Location, "move_to", stop_at_the_second)
        convert(tmp_path / "in", tmp_path / "out")
    assert (tmp_path / "out/day=1/part-00000.parquet").exists()
    with pytest.raises(snowglm.SnowglmError, match=converting.UNFINISHED):
        weights(tmp_path / "out")
    convert(tmp_path / "in", tmp_path / "out")
    assert weights(tmp_path / "out").equals(weights(tmp_path / "in"))
