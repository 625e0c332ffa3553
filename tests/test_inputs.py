"""Data as it comes: in any layout and Arrow type, with gaps, and with faults."""

import datetime
import decimal
import gzip
import math
import shutil
import uuid
from collections import Counter
from numbers import Number

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from helpers import SHARED, cli, needs_shared, write_config
from pyarrow import csv
from small_jobs import config, descend, edited, expected, fit, links, refused, sample, shards

ROWS = sample()
SPARSE = {"numeric": [], "categorical": [], "sparse": [{"keys": "k", "values": "v"}]}
ONLY_KEYS = {"target": None, "numeric": [], "categorical": ["k"]}


def cast(table, name, kind):
    column = table[name]
    if pa.types.is_dictionary(kind):
        column = column.cast(kind.value_type).dictionary_encode()
    elif pa.types.is_decimal(kind):
        column = column.cast(pa.string())
    return table.set_column(table.column_names.index(name), name, column.cast(kind))


def keys_of(*columns):
    """The names that a categorical column's values get, over one shard for each column."""
    tables = [pa.table({"k": column, "y": np.ones(len(column))}) for column in columns]
    return {key for _, feature, key in links(fit(tables, **ONLY_KEYS)) if feature == "k"}


# Layouts


def test_extras_in_a_folder_change_nothing(tmp_path):
    shards(tmp_path, ROWS[:25], pa.table({"other": pa.nulls(0)}), ROWS[:0], ROWS[25:])
    for name in "_SUCCESS", ".part-0.parquet.crc", "part-0.parquet.crc", "README.md":
        (tmp_path / name).write_text("not data")
    shards(tmp_path / "_temporary", ROWS)
    assert links(fit(tmp_path)) == expected(ROWS)


def test_files_globs_and_lists_are_read_in_natural_order(tmp_path):
    folder = shards(tmp_path / "a b [1]", *(ROWS[at : at + 3] for at in range(0, 40, 3)))
    for source in folder, folder / "part-*.parquet", tmp_path / "**/*.parquet", [*folder.iterdir()]:
        assert links(fit(source)) == expected(ROWS)
    with refused("part-0.parquet", "twice"):
        fit([folder, folder / "part-0.parquet"])


@pytest.mark.parametrize("in_files", [False, True])
def test_key_value_folders_are_columns(tmp_path, in_files):
    parts = []
    for at, (day, region) in enumerate([(1, "eu"), (1, "us"), (2, "04"), (10, "a/b")]):
        rows = ROWS[10 * at : 10 * at + 10].drop_columns(["store", "x"])
        parts.append(rows.append_column("store", pa.repeat(region, 10)))
        folder = tmp_path / f"x={day / 10}" / f"store={region.replace('/', '%2F')}"
        shards(folder, parts[-1] if in_files else rows)
        parts[-1] = parts[-1].append_column("x", pa.repeat(day / 10, 10))
    assert links(fit(tmp_path)) == expected(pa.concat_tables(parts))


def test_a_column_may_come_from_the_path_alone(tmp_path):
    shards(tmp_path / "colour=red", ROWS.select(["y"]))
    shards(tmp_path / "colour=__HIVE_DEFAULT_PARTITION__", ROWS.select(["y"]))
    model = fit(tmp_path, target=None, numeric=[])
    assert {key for _, _, key in links(model)} == {None, "red"}
    kept = model.predict(tmp_path, keep="colour")["colour"].to_pylist()
    assert kept == [None] * 40 + ["red"] * 40


@pytest.mark.parametrize("codec", [None, "lz4", "zstd"])
@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_ipc(tmp_path, writer, codec):
    rows, path = cast(ROWS, "colour", pa.dictionary(pa.int8(), pa.string())), tmp_path / "a.arrow"
    with writer(path, rows.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as file:
        file.write_table(rows, max_chunksize=7)
    assert links(fit(path)) == expected(ROWS)
    path.write_bytes(path.read_bytes()[:-40])
    with refused("a.arrow", "can't be read"):
        fit(path)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.csv.gz", "a.jsonl.gz"])
def test_text_tables_give_the_parquet_model(tmp_path, name):
    frame = edited(edited(ROWS, "x", 3, None), "y", 5, None).to_pandas()
    text = frame.to_csv(sep="\t" if "tsv" in name else ",", index=False)
    text = (frame.to_json(orient="records", lines=True) if "json" in name else text).encode()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    frame.to_parquet(tmp_path / "a.parquet")
    assert fit(tmp_path / name).weights == fit(tmp_path / "a.parquet").weights


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.libsvm", "2 1:0.5 7:2\n-1 7:1\n3\n"), ("a.vw", "2 | 1:0.5 7:2\n-1 | 7\n3 |\n")],
)
def test_sparse_text_gives_the_same_model(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    roles = {**SPARSE, "sparse": [{"keys": "features", "values": "values"}]}
    model = fit(tmp_path / name, target=None, label="label", **roles)
    one, seven = ("features", "1"), ("features", "7")
    weights = {(None, f, key and str(key)): weight for (_, f, key), weight in links(model).items()}
    assert weights == descend(
        [(None, 2, {one: 0.5, seven: 2}), (None, -1, {seven: 1}), (None, 3, {})]
    )


def test_data_frames():
    frame = ROWS.to_pandas()
    mixed = frame.assign(unused=[object()] * 40).set_index(frame.index[::-1])
    typed = frame.astype({"store": "Int8", "x": "Float32", "colour": "category"})
    polar = pl.from_arrow(ROWS)
    coded = polar.with_columns(pl.col("colour").cast(pl.Categorical), unused=pl.lit(None))
    named = polar.with_columns(pl.col("colour").cast(pl.Enum(["unseen", "red", "green", "blue"])))
    batch, indexed = ROWS.to_batches()[0], frame.set_index("store")
    for data in frame, mixed, typed, indexed, polar, coded, named, batch, ROWS.to_reader():
        assert links(fit(data)) == expected(ROWS)


def test_what_is_no_table_is_refused():
    with refused("ndarray", "table"):
        fit(np.zeros((3, 4)))
    with refused("colour"):
        fit(ROWS.to_pandas().assign(colour=["red", 1] * 20))
    with refused("Series"):
        fit(ROWS.to_pandas()["x"])
    with refused("LazyFrame"):
        fit(pl.from_arrow(ROWS).lazy())


# Types


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("x", kind) for kind in (pa.float16(), pa.float32(), pa.int8(), pa.uint64())),
        *(("x", kind) for kind in (pa.decimal32(5, 2), pa.decimal128(9, 2), pa.decimal256(50, 9))),
        *(("y", kind) for kind in (pa.float16(), pa.uint8(), pa.decimal128(9, 2))),
        *(("store", kind) for kind in (pa.int8(), pa.uint16(), pa.int32(), pa.uint64())),
        *(("store", kind) for kind in (pa.float16(), pa.float64(), pa.decimal128(9, 2))),
        *(("colour", kind) for kind in (pa.large_string(), pa.string_view(), pa.binary())),
        ("x", pa.dictionary(pa.int8(), pa.float64())),
        ("y", pa.dictionary(pa.int8(), pa.float64())),
        ("store", pa.dictionary(pa.uint8(), pa.int64())),
        ("colour", pa.dictionary(pa.uint64(), pa.large_string())),
    ],
    ids=str,
)
def test_any_type_that_holds_the_values_gives_the_same_model(tmp_path, name, kind):
    parts = [cast(ROWS[:15], name, kind), ROWS[15:20], cast(ROWS[20:], name, kind)]
    parts[1] = parts[1].select(ROWS.column_names[::-1])
    plain = fit(ROWS).weights
    assert fit(parts).weights == plain
    assert fit(shards(tmp_path, *parts)).weights == plain


@pytest.mark.parametrize(
    "listed",
    [pa.list_, pa.large_list, pa.list_view, pa.large_list_view, lambda kind: pa.list_(kind, 2)],
)
def test_any_kind_of_list_sliced_and_with_nulls(listed):
    rows = [
        {"store": [9, 9], "y": [9, 9], "k": ["z", "z"], "v": [9, 9]},
        {"store": [1, 2], "y": [3, 4], "k": ["a", "b"], "v": [1, 2]},
        {"store": None, "y": None, "k": ["a", "z"], "v": [1, 2]},
        {"store": [2, None], "y": [5, 6], "k": None, "v": None},
        {"store": [2, 1], "y": [None, 7], "k": [None, "b"], "v": [1, 0.5]},
        {"store": [1, 2], "y": None, "k": ["z", "b"], "v": [1, 1]},
        {"store": [2, 1], "y": [1, 2], "k": ["a", "b"], "v": [None, math.nan]},
    ]
    kinds = {"store": pa.int16(), "y": pa.float32(), "k": pa.string(), "v": pa.float64()}
    table = pa.Table.from_pylist(rows, pa.schema((n, listed(kind)) for n, kind in kinds.items()))
    model, both = fit(table[1:], **SPARSE), {("k", "a"): 1, ("k", "b"): 2}
    assert links(model) == descend(
        [(1, 3, both), (2, 4, both), (2, 5, {}), (1, 7, {("k", "b"): 0.5}), (2, 1, {}), (1, 2, {})]
    )
    assert model.manifest["rows"]["train"]["skipped"] == 5
    kept = model.predict(table[1:3], keep="k")["k"].to_pylist()
    assert kept == [["a", "b"], ["a", "b"], ["a", "z"]]


def test_values_behind_a_null_list_are_not_read():
    offsets, hidden = pa.array([0, 1, 3, 4]), pa.array([False, True, False])
    keys = pa.ListArray.from_arrays(offsets, pa.array(["a", "x", "y", "b"]), mask=hidden)
    assert keys_of(keys) == {"a", "b"}


def test_a_null_in_a_dictionary_is_a_null():
    coded = pa.array(edited(ROWS, "y", 0, None)["y"].to_pylist()).dictionary_encode("encode")
    assert links(fit(sample(y=coded))) == expected(ROWS[1:])
    assert keys_of(pa.array(["a", None]).dictionary_encode("encode")) == {"a"}


MIDNIGHT = datetime.datetime(2024, 1, 31)


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        ([[-(2**63), 2**63 - 1, 0, -1]], {-(2**63), 2**63 - 1, 0, -1}),
        (
            [[2**63 - 1, 2**63 - 2], [-(2**63), 1 - 2**63]],
            {2**63 - 1, 2**63 - 2, -(2**63), 1 - 2**63},
        ),
        ([pa.array([-(2**31), 2**31 - 1], pa.int32())], {-(2**31), 2**31 - 1}),
        ([[-3, None, -5], [4.0, math.nan, -0.0]], {-3, -5, 4, 0}),
        ([[7, 8], ["7", "007", "NA", ""]], {"7", "8", "007", "NA", ""}),
        ([[True, None], ["true", "false"]], {"true", "false"}),
        ([[MIDNIGHT.date()], [MIDNIGHT], pa.array([MIDNIGHT], pa.date64())], {"2024-01-31"}),
        (
            [pa.array([MIDNIGHT.replace(hour=5)], pa.timestamp(unit)) for unit in ("s", "ns")],
            {"2024-01-31T05:00:00"},
        ),
        ([["a:b", "x y", "größe", "a\0b", "a\nb"]], {"a:b", "x y", "größe", "a\0b", "a\nb"}),
        ([[[], None], [None], [[None]], [["a"]], ["b"]], {"a", "b"}),
        ([pa.array([None], pa.string()), pa.array([None], pa.int64())], set()),
        ([pa.DictionaryArray.from_arrays([0, 0], [1.0, 2.5])], {1}),
        ([pa.DictionaryArray.from_arrays([0, 1, 2], ["a", "b", "a"])], {"a", "b"}),
        (
            [pa.array([["a", "b"], None], pa.list_(pa.dictionary(pa.int8(), pa.string())))],
            {"a", "b"},
        ),
        ([pa.array(["a", None, "b"], pa.string_view()).dictionary_encode()], {"a", "b"}),
        (
            [pl.Series([["a"], None, ["b", None]]).to_arrow(compat_level=pl.CompatLevel.newest())],
            {"a", "b"},
        ),
        ([pa.array([b"ab", b"cd"], pa.binary(2))], {"ab", "cd"}),
    ],
)
def test_names(columns, names):
    assert keys_of(*columns) == names


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([1.0, 2.5], "row 1"),
        ([1.0, math.inf], "row 1"),
        ([2.0**53, 2.0**53 + 2], "row 1"),
        (np.float32([1, 2**24 + 2]), "lost digits"),
        (pc.run_end_encode(["a", "a"]), "run_end_encoded"),
        (pa.array([1.0, 1.0, 2.5]).dictionary_encode(), "row 2"),
        (pa.array([1, 2**63], pa.uint64()), "row 1"),
        ([decimal.Decimal("1.0"), decimal.Decimal("1.5")], "row 1"),
        ([[b"a", b"b"], [b"\xff"]], "row 1"),
        ([{"a": 1}], "struct"),
        ([[["a"]]], "list<item: list"),
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), "map"),
        ([datetime.timedelta(1)], "duration"),
        (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), "uuid"),
    ],
)
def test_what_can_be_no_name_is_refused(column, cause):
    with refused("'k'", cause):
        keys_of(column)


def test_extreme_targets_keep_their_own_models():
    ids = np.array([-(2**63), 2**63 - 1, 2**53 + 1])[ROWS["store"].to_numpy() - 1]
    model = fit(sample(store=ids))
    assert links(model) == expected(sample(store=ids))
    assert model.predict(sample(store=ids))["target"].to_pylist() == ids.tolist()


@pytest.mark.parametrize("name", ["a.b", "x.list.element", " ", "größe", "a=b", "target", "it's"])
@pytest.mark.parametrize("role", ["store", "y", "x", "colour"])
def test_odd_column_names(tmp_path, role, name):
    rows = ROWS.rename_columns({role: name}).append_column("a", pa.array([{"b": 1}] * 40))
    key = {"store": "target", "y": "label", "x": "numeric", "colour": "categorical"}[role]
    weights = links(fit(shards(tmp_path, rows), **{key: name}))
    assert {(t, role if f == name else f, k): w for (t, f, k), w in weights.items()} == expected(
        ROWS
    )


# What rows mean


def test_repeats_add_up_and_columns_share_no_weight():
    rows = {
        "y": [1, 2],
        "from": [["US", "US"], ["US"]],
        "to": ["US", "intercept"],
        "intercept": [2, 3],
    }
    model = fit(pa.table(rows), target=None, numeric=["intercept"], categorical=["from", "to"])
    first = {("from", "US"): 2, ("to", "US"): 1, ("intercept", None): 2}
    second = {("from", "US"): 1, ("to", "intercept"): 1, ("intercept", None): 3}
    weights = links(model)
    assert weights == descend([(None, 1, first), (None, 2, second)])
    score = sum(weights[None, *name] * s for name, s in {("(intercept)", None): 1, **first}.items())
    assert model.predict(pa.table(rows))["prediction"][0].as_py() == pytest.approx(score)


def test_null_features_are_absent_and_null_labels_counted(tmp_path):
    gaps = edited(edited(ROWS[10:20], "y", 0, None), "store", 1, None)
    blank = sample(x=pa.nulls(40), colour=pa.nulls(40))[20:30]
    unlabelled = sample(y=pa.nulls(40), store=pa.nulls(40))[30:]
    model = fit(shards(tmp_path, ROWS[:10], gaps, blank, unlabelled))
    examples = [
        (r["store"], r["y"], {("x", None): r["x"], ("colour", r["colour"]): 1} if at < 20 else {})
        for at, r in enumerate(ROWS[:30].to_pylist())
        if at not in (10, 11)
    ]
    assert links(model) == descend(examples)
    counts = {"rows": 40, "examples": 28, "skipped": 12, "zero_weight": 0}
    assert model.manifest["rows"]["train"] == counts


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view(), pa.int32(), pa.float64()], ids=str)
def test_an_all_null_column_may_have_any_type(tmp_path, kind):
    """Writers must guess a type for it: pandas says double, DuckDB int32 and Spark string."""

    def weights(kind):
        blank = sample(**{name: pa.nulls(40, kind) for name in ("x", "colour")})
        return fit(shards(tmp_path, ROWS, blank)).weights

    assert weights(kind) == weights(pa.null())


def test_sample_weights():
    ones, plain = sample(w=np.ones(40)), fit(ROWS)
    assert fit(ones, weight="w").weights == plain.weights
    assert fit(ones, weight="w").metrics == plain.metrics
    zeroed, without = fit(edited(ones, "w", 0, 0), weight="w"), fit(ROWS[1:])
    assert zeroed.weights == without.weights
    assert zeroed.metrics["train"] == without.metrics["train"] | {"zero_weight": 1}
    for bad in -1, math.nan, math.inf, None:
        with refused("row 7", "'w'"):
            fit(edited(ones, "w", 7, bad), weight="w")


def test_a_target_of_one_row_or_one_label():
    rows = pa.table(
        {"store": [1, 1, 1, 1, 2, 2, 3], "y": [0, 1, 0, 1, 1, 1, 0], "x": [0, 1] * 3 + [1]}
    )
    model = fit(rows, {"family": "bernoulli"}, categorical=[], test=rows)
    assert np.isfinite(model.weights["weight"]).all()
    tested = [row for row in model.target_metrics.to_pylist() if row["split"] == "test"]
    assert [row["auc"] for row in tested] == [1, None, None]
    assert all(map(math.isfinite, model.metrics["test"].values()))


def test_the_model_holds_just_the_links_that_occur():
    random, count = np.random.default_rng(0), 200_000
    targets, keys = np.arange(count) % 10_000, random.integers(0, 5_000_000, 10 * count)
    lists = pa.FixedSizeListArray.from_arrays(keys, 10)
    rows = pa.table({"store": targets, "y": random.normal(size=count), "k": lists})
    model = fit(rows, run={"memory": "400MB"}, numeric=[], categorical=["k"])
    pairs = len(np.unique(np.repeat(targets, 10) * 5_000_000 + keys))
    assert len(model.weights) == pairs + 10_000
    assert sum(file["size"] for file in model.manifest["files"]) < 32 * pairs


# Order

STAMPS = [MIDNIGHT + datetime.timedelta(hours=37 * hours) for hours in range(40)]


@pytest.mark.parametrize(
    "ascending",
    [
        np.arange(40) - 2**62,
        np.linspace(-3, 3, 40),
        STAMPS,
        [stamp.date() for stamp in STAMPS],
        [stamp.isoformat() for stamp in STAMPS],
        [f"{stamp:%Y/%m/%d}" for stamp in STAMPS],
        [f"2024-01-31 10:00:00.{number * 25:03}".rstrip("0").rstrip(".") for number in range(40)],
        sorted(uuid.uuid5(uuid.NAMESPACE_URL, str(number)).hex for number in range(40)),
        [f"week {number:03}" for number in range(40)],
        pa.array(range(40), pa.duration("s")),
        pa.array(range(40), pa.int32()).cast(pa.time32("s")),
        pa.array(STAMPS).dictionary_encode(),
    ],
    ids=lambda values: str(values[1]),
)
def test_order_by(ascending):
    rows = sample(at=ascending).take(np.random.default_rng(0).permutation(40))
    assert links(fit([rows[:9], rows[9:]], order_by="at")) == expected(ROWS)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["31/01/2024", "01/02/2024"], "year"),
        (["01.02.24 10:00", "31.01.24 11:00"], "year"),
        (["31 Jan 2024", "01 Feb 2024"], "year"),
        (["Jan 31, 2024", "Feb 01, 2024"], "year"),
        (["2024-01-31 11:00 AM", "2024-01-31 01:00 PM"], "24"),
        (["2024-10-27T02:30:00+02:00", "2024-10-27T02:10:00+01:00"], "zone"),
        (["Mon 10:00", "Friday 09:00"], "digits"),
        (pa.array(pd.Categorical(["low", "high"], ["low", "high"], ordered=True)), "ranks"),
        (["9", "10"], "'10' before '9'"),
        (["-1", "-2"], "'-1' before '-2'"),
        (["2024-9-30", "2024-10-1"], "'2024-10-1' before '2024-9-30'"),
        (["day 9", "day 10"], "'day 10' before 'day 9'"),
        (["a", None], "null"),
        ([1.0, math.nan], "NaN"),
    ],
)
def test_an_order_that_would_mislead_is_refused(values, cause):
    rows = sample(2, at=values)
    with refused("'at'", cause):
        fit([rows[:1], rows[1:]], order_by="at")


# Faults


@pytest.mark.parametrize(
    ("rows", "roles", "words"),
    [
        (ROWS.drop_columns("y"), {}, ["'y'", "data.label", "missing"]),
        (ROWS.rename_columns({"colour": "color"}), {}, ["'colour'", "did you mean color"]),
        (ROWS.append_column("x", ROWS["y"]), {}, ["'x'", "twice"]),
        (cast(ROWS, "x", pa.string()), {}, ["'x'", "string"]),
        (sample(x=[[1.0]] * 40), {}, ["'x'", "list"]),
        (edited(ROWS, "x", 31, math.inf), {}, ["'x'", "row 31", "infinite"]),
        (edited(ROWS, "y", 31, -math.inf), {}, ["'y'", "row 31", "inf"]),
        (edited(ROWS, "y", 31, math.nan), {}, ["'y'", "row 31", "nan"]),
        (sample(2, store=[[1], [1, 2]], y=[[1], [1]]), {}, ["'y'", "row 1", "unequal"]),
        (sample(2, y=[[1], [1]]), {}, ["'y'", "list of targets"]),
        (sample(2, k=[[1], [1, 2]], v=[[1], [1]]), SPARSE, ["'v'", "row 1", "unequal"]),
        (sample(2, k=[[1], [2]], v=[[1], [math.inf]]), SPARSE, ["'v'", "row 1", "infinite"]),
    ],
)
def test_a_faulty_shard_is_named_and_nothing_is_published(tmp_path, rows, roles, words):
    folder = shards(tmp_path / "data", sample(k=[[1]] * 40, v=[[1]] * 40), rows)
    with refused("part-1.parquet", *words):
        fit(folder, run={"output": tmp_path / "run"}, **roles)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-9], lambda b: b[:0], lambda b: b[:4] + bytes(200) + b[204:], lambda b: b[300:]],
    ids=["cut short", "empty", "zeroed", "headless"],
)
def test_a_damaged_shard_is_refused(tmp_path, damage):
    path = shards(tmp_path, ROWS, ROWS) / "part-1.parquet"
    path.write_bytes(damage(path.read_bytes()))
    with refused("part-1.parquet", "can't be read"):
        fit(tmp_path)


def test_nothing_to_learn_from_is_refused(tmp_path):
    (tmp_path / "_SUCCESS").touch()
    for source in tmp_path, tmp_path / "*.parquet", tmp_path / "absent":
        with refused("no data files", str(source)):
            fit(source)
    for rows in ROWS[:0], sample(y=pa.nulls(40)), shards(tmp_path, ROWS[:0]), pd.DataFrame():
        with refused("nothing to learn"):
            fit(rows)
    with refused("empty"):
        fit([])


def test_a_diverging_target_gets_a_short_message(tmp_path):
    data = shards(tmp_path / "data", edited(sample(store=["a", "b"] * 20), "x", 3, 1e6))
    job = write_config(tmp_path / "job.toml", **config(data, run={"output": "run"}))
    message = cli("train", job, status=1).stderr.splitlines()[-1]
    assert all(word in message for word in ("target 'b'", "part-0.parquet, row", "learner.rate"))
    assert not (tmp_path / "run").exists()


# The Parquet project's own test files

CORPUS = SHARED / "formats/parquet"
UNREADABLE = {"incorrect_map_schema.parquet": "Map keys must be annotated as required"}
SUMMING = {"rule": "batch-gd", "rate": 1}
"""With label 1, one such step makes each weight the sum of its strengths."""


def spelling(value):
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return value.decode() if isinstance(value, bytes) else str(value)


def sums_and_refusals(table):
    """What each column comes to as a feature, or why it is none."""
    sums, roles, refusals = Counter(), {"numeric": [], "categorical": []}, {}
    for field, column in zip(table.schema, table.columns, strict=True):
        name, is_list = field.name, pa.types.is_list(field.type)
        values = (pc.list_flatten(column) if is_list else column).drop_null()
        if pa.types.is_nested(values.type):
            refusals[name] = "can't be read as a name"
        elif all(isinstance(value, Number) for value in values.to_pylist()) and not is_list:
            roles["numeric"].append(name)
            sums[name, None] = sum(float(v) for v in values.to_pylist() if v == v)
        else:
            try:
                sums.update([(name, spelling(value)) for value in values.to_pylist()])
                roles["categorical"].append(name)
            except UnicodeError:
                refusals[name] = "is not UTF-8 text"
    return sums, roles, refusals


def summed(path, folder, **roles):
    (folder / "y=1").mkdir(exist_ok=True)
    shutil.copy(path, folder / "y=1")
    model = fit(folder, SUMMING, **{"target": None, "numeric": [], "categorical": [], **roles})
    weights = links(model).items()
    return {(f, k if k is None else str(k)): w for (_, f, k), w in weights if f != "(intercept)"}


@needs_shared
@pytest.mark.parametrize("path", sorted(CORPUS.glob("*.parquet")), ids=lambda path: path.stem)
def test_each_column_of_the_corpus_is_read_or_refused(tmp_path, path):
    if path.name in UNREADABLE or not len(pq.read_table(path)):
        with refused(UNREADABLE.get(path.name, "nothing to learn from")):
            summed(path, tmp_path)
        return
    if path.stem == "int96_from_spark":  # Its years go beyond what nanoseconds can count.
        keys = {key for _, key in summed(path, tmp_path, categorical=["a"])}
        assert {"2024-01-01T20:34:56.123456", "9999-12-31T03:00:00"} < keys
        return
    table = pq.read_table(path)
    if (stated := path.with_name(f"{path.stem}_expect.csv")).exists():
        reading = csv.ReadOptions(column_names=table.column_names, skip_rows=1)
        types = csv.ConvertOptions(column_types=table.schema, strings_can_be_null=True)
        table = csv.read_csv(stated, reading, convert_options=types)
    sums, roles, refusals = sums_and_refusals(table)
    weights = summed(path, tmp_path, **roles)
    assert dict.fromkeys(sums, 0) | weights == pytest.approx(dict(sums))
    for name, cause in refusals.items():
        with refused(path.name, repr(name), cause):
            summed(path, tmp_path, categorical=[name])
