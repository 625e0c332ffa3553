"""What an unattended retraining meets: the ledger, the gate, the versions, and being killed."""

import json
import os
import shutil
import signal
import time

import pyarrow as pa
import pyarrow.csv
import pytest
from helpers import ROOT, cli, write_config
from scheduling import DATA, DECAYING, links, rows, start_until, write

import snowglm
from snowglm import SnowglmError


class Nightly:
    """A job whose shard ``n`` holds ``rows(n)``."""

    def __init__(self, folder):
        self.folder, self.inbox, self.output = folder, folder / "inbox", folder / "out"
        self.inbox.mkdir()
        self.sections = {
            "data": DATA | {"train": self.inbox},
            "learner": dict(DECAYING),
            "run": {"output": self.output},
            "retrain": {"settle_seconds": 0},
        }

    @property
    def config(self):
        return write_config(self.folder / "job.toml", **self.sections)

    def shard(self, name):
        return self.inbox / f"{name}.parquet"

    def add(self, *numbers, **options):
        for number in numbers:
            write(self.shard(number), rows(number, **options))

    def __call__(self, **options):
        result = snowglm.retrain(self.config, **options)
        return result.status, int(result.version)

    def learn(self, *numbers):
        for number in numbers:
            self.add(number)
            assert self()[0] == "promoted"

    def gate(self, table=None):
        self.sections["data"]["test"] = write(self.folder / "test.parquet", table or rows(99, 200))

    def compact(self, *numbers, into="all"):
        write(self.shard(into), pa.concat_tables(map(rows, numbers)))
        for number in numbers:
            self.shard(number).unlink()

    @property
    def current(self):
        return int((self.output / "CURRENT").read_text())

    @property
    def versions(self):
        return sorted(int(path.name) for path in self.output.glob("0*"))

    def serves(self, *parts):
        """Whether the model in service is that of one pass over these shards or tables."""
        table = pa.concat_tables(rows(part) if isinstance(part, int) else part for part in parts)
        whole = snowglm.train({"data": DATA | {"train": table}, "learner": DECAYING})
        return links(snowglm.load(self.output)) == links(whole)


@pytest.fixture
def job(tmp_path):
    return Nightly(tmp_path)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def csv_text(table):
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(table, sink)
    return sink.getvalue().to_pybytes()


def test_firing_twice_is_firing_once(job):
    job.add(1, 2)
    assert "Version 000001 is in service" in cli("retrain", job.config).stdout
    before = snapshot(job.output)
    assert "Nothing new" in cli("retrain", job.config).stdout
    assert snapshot(job.output) == before
    assert job.serves(1, 2)


def test_new_targets_and_features_are_added_and_the_untouched_carry_over(job):
    names = ("blue", "a:b", "x y", "größe")
    parts = rows(1, colours=["red"]), rows(2, targets="bc", colours=names)
    for number, part in enumerate(parts):
        write(job.shard(number), part)
        job()
        job.shard(number).unlink()
        job()
    first, second = (links(snowglm.load(job.output / name)) for name in ("000001", "000002"))
    assert {k: w for k, w in second.items() if k[0] == "a"} == {
        k: w for k, w in first.items() if k[0] == "a"
    }
    assert {key for target, _, key in second if target == "b"} == {None, "red", *names}
    assert {key for target, _, key in second if target == "c"} == {None, *names}
    assert job.serves(*parts)


@pytest.mark.parametrize("run", [{"runner": "processes"}, {"memory": "1MB", "partitions": 3}])
def test_any_runner_and_memory_give_the_same_version(job, run):
    job.gate()
    job.learn(1)
    job.add(2, count=20_000, targets="abcdefg")
    job.sections["run"] |= run
    assert job() == ("promoted", 2)
    assert job.serves(1, rows(2, 20_000, "abcdefg"))


def test_copied_touched_and_moved_shards_are_not_learned_again(job):
    job.learn(1, 2)
    shutil.copy(job.shard(1), job.shard("copy"))
    os.utime(job.shard(2), (1, 1))
    assert job() == ("nothing new", 2)
    job.inbox = job.sections["data"]["train"] = job.inbox.rename(job.folder / "moved")
    job.add(3)
    shutil.copy(job.shard(3), job.shard("twin"))
    assert job() == ("promoted", 3)
    assert job.serves(1, 2, 3)


def test_an_old_shard_is_not_read(job):
    job.learn(1)
    stat = job.shard(1).stat()
    job.shard(1).write_bytes(bytes(stat.st_size))
    os.utime(job.shard(1), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    job.learn(2)
    assert job.serves(1, 2)


def test_a_late_shard_is_learned_once(job):
    job.learn(1, 3, 2)
    assert job() == ("nothing new", 3)
    assert job.serves(1, 3, 2)


def test_the_same_bytes_in_another_partition_are_other_rows(job):
    for target in "ab":
        write(job.inbox / f"t={target}/part.parquet", rows(1).drop_columns("t"))
        assert job()[0] == "promoted"
    assert job.serves(rows(1, targets="a"), rows(1, targets="b"))


def test_a_listed_file_may_go_but_not_the_input_folder(job):
    job.add(1, 2)
    job.sections["data"]["train"] = [job.shard(1), job.shard(2)]
    job()
    shutil.rmtree(job.inbox)
    assert job() == ("nothing new", 1)
    job.sections["data"]["train"] = job.inbox
    with pytest.raises(SnowglmError, match="inbox does not exist"):
        job()


def test_shards_without_examples_change_nothing(job):
    with pytest.raises(SnowglmError, match="no finished shard"):
        job()
    assert not job.output.exists()
    job.gate()
    job.learn(1)
    write(job.shard(2), rows(2)[:0])
    write(job.shard(3), rows(3).set_column(3, "y", pa.nulls(60, pa.float64())))
    assert job() == ("promoted", 2)
    assert snowglm.load(job.output).manifest["rows"]["train"]["skipped"] == 60
    assert job.serves(1)
    job.learn(2)  # The empty one was a placeholder.
    assert job.serves(1, 2)


def test_a_changed_shard_needs_a_rebuild_which_can_be_repeated(job):
    job.learn(1, 2)
    write(job.shard(1), rows(7))
    for accept in None, "new":
        with pytest.raises(SnowglmError, match=r"1\.parquet has changed.*--rebuild"):
            job(accept=accept)
    cli("retrain", job.config, "--rebuild")
    assert job(rebuild=True) == job() == ("nothing new", 3)
    assert job.serves(7, 2)


@pytest.mark.parametrize("looked", [False, True])
def test_a_shard_that_moves_and_changes_is_not_learned_again(job, looked):
    job.learn(1, 2)
    job.inbox = job.sections["data"]["train"] = job.inbox.rename(job.folder / "moved")
    if looked:
        job()
    write(job.shard(1), pa.concat_tables([rows(1), rows(7)]))
    with pytest.raises(SnowglmError, match=r"1\.parquet.*(changed|vanished)"):
        job()


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("learner.rule", {"learner.rule": "egd-pm"}),
        ("learner.family", {"learner.family": "poisson"}),
        ("learner.standardize", {"learner.standardize": True}),
        ("data.numeric", {"data.numeric": []}),
    ],
)
def test_a_setting_that_invalidates_the_state_is_named(job, key, changes):
    job.learn(1)
    with pytest.raises(SnowglmError, match=f"{key} has changed.*--rebuild"):
        job(settings=changes)


def test_the_rate_may_change(job):
    job.learn(1)
    job.add(2)
    assert job(settings={"learner.rate": 1e-300}) == ("promoted", 2)
    assert job.serves(1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learner": {"rule": "batch-gd"}}, "would forget"),
        ({"learner": {"rule": "gd", "rate": 0.1}, "retrain": {"half_life": 9}}, "nothing to fade"),
        ({"data": DATA | {"train": rows(1)}}, "must be paths"),
    ],
)
def test_jobs_that_cannot_be_retrained_are_refused(job, changes, message):
    with pytest.raises(SnowglmError, match=message):
        snowglm.retrain(job.sections | changes)


def test_an_output_of_something_else_is_refused(job):
    job.add(1)
    snowglm.train(job.config)
    with pytest.raises(SnowglmError, match="belongs to `snowglm train`"):
        job()
    with pytest.raises(SnowglmError, match="is not the output of `snowglm retrain`"):
        snowglm.rollback(job.output)
    (job.output / "manifest.json").unlink()
    with pytest.raises(SnowglmError, match="which snowglm did not write"):
        job()


def test_a_cut_parquet_shard_waits_and_in_the_end_is_an_error(job, caplog):
    job.learn(1)
    job.add(2, 3)
    whole = job.shard(2).read_bytes()
    job.shard(2).write_bytes(whole[:-20])
    assert job() == ("promoted", 2)
    assert "2.parquet is left for later" in caplog.text
    os.utime(job.shard(2), (time.time() - 7200,) * 2)
    with pytest.raises(SnowglmError, match=r"2\.parquet can't be read"):
        job()
    job.shard(2).write_bytes(whole)
    job()
    assert job.serves(1, 3, 2)


def test_a_text_shard_waits_until_it_is_whole_and_closed(job):
    job.learn(1)
    text, path = csv_text(rows(2)), job.inbox / "2.csv"
    line_end = text.index(b"\n", len(text) // 2) + 1
    path.write_bytes(text[: line_end - 3])
    assert job() == ("nothing new", 1)
    with path.open("wb", buffering=0) as file:
        file.write(text[:line_end])
        os.utime(path, (time.time() - 7200,) * 2)  # However long its writer pauses.
        assert job() == ("nothing new", 1)
        file.write(text[line_end:])
    assert job() == ("promoted", 2)
    assert job.serves(1, 2)


def test_a_shard_that_changes_while_it_is_learned_publishes_nothing(job):
    job.learn(1)
    job.add(2)
    process = start_until("SIGSTOP", "weights/", "retrain", job.config)
    os.waitpid(process.pid, os.WUNTRACED)
    job.add(2, count=90)
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 1
    assert job.versions == [1]
    job()
    assert job.serves(1, rows(2, 90))


def test_a_bad_shard_leaves_the_old_version_in_service(job):
    job.learn(1)
    write(job.shard(2), rows(2).drop_columns("y"))
    with pytest.raises(SnowglmError, match=r"2\.parquet"):
        job()
    write(job.shard(2), rows(2).set_column(1, "x", [[1e6] * 60]))
    with pytest.raises(SnowglmError, match="diverged"):
        job()
    assert job.versions == [1]
    assert job.serves(1)


def test_a_rolling_window(job):
    job.learn(1, 2)
    job.shard(1).unlink()
    assert job() == ("nothing new", 2)
    job.learn(3)
    job.shard(2).unlink()
    job.add(4)
    with pytest.raises(SnowglmError, match="--accept-new"):
        job()
    cli("retrain", job.config, "--accept-new")
    job.learn(5)
    assert job.serves(1, 2, 3, 4, 5)


def test_a_rolling_window_of_folders_needs_no_flag(job):
    for day in 1, 2, 3:
        shutil.rmtree(job.inbox)
        write(job.inbox / f"day={day}/part.parquet", rows(day))
        assert job() == ("promoted", day)
    assert job.serves(1, 2, 3)


@pytest.mark.parametrize("fresh", [[], [rows(3, 50)]])
def test_compaction_stops_until_it_is_accepted(job, fresh):
    job.gate()
    job.learn(1, 2)
    job.compact(1, 2)
    for table in fresh:
        write(job.shard(3), table)
    for _ in range(2):
        with pytest.raises(SnowglmError, match=r"1\.parquet.*--accept-compaction"):
            job()
    cli("retrain", job.config, "--accept-compaction")
    assert job() == ("nothing new", 3)
    job.learn(4)
    assert job.serves(1, 2, *fresh, 4)


def test_under_auto_a_compaction_leaves_the_model_as_it_is(job):
    job.sections["learner"] = {}
    job.gate()
    job.learn(1, 2)
    before = snowglm.load(job.output)
    job.compact(1, 2)
    assert job(accept="compacted") == ("promoted", 3)
    assert links(snowglm.load(job.output)) == links(before)
    job.add(3, count=500, slope=-2)
    assert job() == ("rejected", 4)


def test_compaction_into_another_folder_can_be_accepted(job):
    write(job.inbox / "hourly/1.parquet", rows(1))
    job()
    shutil.rmtree(job.inbox / "hourly")
    write(job.inbox / "daily/1.parquet", rows(1).select(["y", "t", "x", "c"]))
    job(accept="compacted")
    assert job.serves(1)


def test_a_rollback_undoes_the_acceptance_of_a_compaction(job):
    job.learn(1, 2)
    job.compact(1, 2)
    job(accept="compacted")
    job()
    snowglm.rollback(job.output)
    with pytest.raises(SnowglmError, match="looks like compaction"):
        job()


def test_a_compaction_under_way_or_mixed_with_new_rows_is_not_guessed_at(job):
    job.learn(1, 2, 3)
    job.compact(1, 2)
    whole = job.shard("all").read_bytes()
    job.shard("all").write_bytes(whole[:99])
    assert job() == ("nothing new", 3)
    job.shard("all").write_bytes(whole)
    job.shard("rest").write_bytes(whole[:99])
    with pytest.raises(SnowglmError, match=r"rest\.parquet is unfinished"):
        job(accept="compacted")
    job.add(4)
    job.compact(3, 4, into="rest")
    with pytest.raises(SnowglmError, match="not clear which are new"):
        job(accept="compacted")


def test_the_manifest_tells_how_the_old_version_did_on_the_new_data(job):
    job.gate()
    job.learn(1)
    job.add(2, targets="abc")
    job()
    old, new = (snowglm.load(job.output / name) for name in ("000001", "000002"))
    gate = new.manifest["version"]["gate"]
    assert gate["before"]["new_data"] == old.evaluate(job.shard(2))
    assert gate["in_service"] == old.metrics["test"][gate["metric"]]
    assert gate["candidate"] == new.metrics["test"][gate["metric"]]


def test_a_worse_candidate_is_kept_once_and_its_shards_stay_unconsumed(job):
    job.gate()
    job.learn(1)
    job.add(2, slope=-2)
    assert "not promoted" in cli("retrain", job.config, status=3).stderr
    before = snapshot(job.output)
    assert job() == ("rejected", 2)
    assert snapshot(job.output) == before
    assert job.serves(1)
    job.add(3, count=2000)
    assert job() == ("promoted", 3)
    assert job.serves(1, rows(2, slope=-2), rows(3, 2000))


def test_a_rejected_candidate_can_be_dropped_or_promoted_after_all(job):
    job.gate()
    job.learn(1)
    job.add(2, slope=-2)
    assert job() == ("rejected", 2)
    assert job(settings={"retrain.margin": 100}) == ("promoted", 2)
    snowglm.rollback(job.output)
    job.shard(2).unlink()
    job.add(3, count=500)
    assert job() == ("promoted", 3)
    assert job.serves(1, rows(3, 500))


def test_the_gate_compares_on_the_targets_that_both_know(job):
    hard = rows(5, targets="c", slope=300)
    job.gate(pa.concat_tables([rows(99, 200), hard]))
    job.learn(1)
    write(job.shard(2), hard[:2])
    assert job() == ("promoted", 2)
    job.shard(2).unlink()
    job.add(3, slope=-2)
    assert job(rebuild=True) == ("rejected", 3)  # Though it is spared the hard target.


def test_rolled_back_shards_are_unconsumed(job):
    job.learn(1, 2, 3)
    assert "000002 is in service" in cli("rollback", job.output).stdout
    assert snowglm.rollback(job.output) == "000001"
    assert job.serves(1)
    for to, message in (None, "no earlier version"), (9, "no version 9. It has 000001, "):
        with pytest.raises(SnowglmError, match=message):
            snowglm.rollback(job.output, to=to)
    assert job() == ("promoted", 4)
    assert job.serves(1, 2, 3)


@pytest.mark.parametrize("pattern", ["weights/*", "manifest.json"])
def test_a_damaged_version_can_be_left_and_is_never_served_again(job, pattern):
    job.learn(1, 2)
    file = next((job.output / "000002").glob(pattern))
    file.write_bytes(file.read_bytes()[::-1])
    snowglm.rollback(job.output, to=1)
    with pytest.raises(SnowglmError, match="damaged"):
        snowglm.rollback(job.output, to=2)
    assert job() == ("promoted", 3)
    assert job.serves(1, 2)


def test_current_may_be_edited_by_hand(job):
    job.learn(1, 2)
    (job.output / "CURRENT").write_text("1\r\n")
    assert job.serves(1)
    job.learn(3)
    assert job.serves(1, 2, 3)


@pytest.mark.parametrize("text", [None, "", "latest", "000009"])
def test_a_lost_current_never_starts_from_nothing(job, text):
    job.learn(1)
    job.shard(1).unlink()
    job()
    job.add(2)
    (job.output / "CURRENT").unlink()
    if text is not None:
        (job.output / "CURRENT").write_text(text)
    with pytest.raises(SnowglmError, match=r"CURRENT must name.*000001.*rollback"):
        job()
    snowglm.rollback(job.output, to=1)
    job()
    assert job.serves(1, 2)


def test_keep_spares_the_version_in_service_and_the_users_files(job):
    job.gate()
    job.sections["retrain"] |= {"keep": 1, "margin": 1}
    job.learn(1, 2)
    assert job.versions == [2]
    for number in 3, 4:
        job.add(number, slope=-2)
        assert job() == ("rejected", number)
    assert job.versions == [2, 4]
    assert job.serves(1, 2)
    (job.output / "000002/notes.txt").write_text("mine")
    job.add(5, count=3000)
    assert job() == ("promoted", 5)
    assert job.versions == [2, 5]
    assert os.listdir(job.output / "000002") == ["notes.txt"]


def test_overlapping_calls_cannot_both_write(job):
    job.learn(1)
    job.add(2)
    first = start_until("SIGSTOP", "CURRENT", "retrain", job.config)
    os.waitpid(first.pid, os.WUNTRACED)
    try:
        assert "another job is writing" in cli("retrain", job.config, status=1).stderr
        with pytest.raises(SnowglmError, match="another job is writing"):
            snowglm.rollback(job.output, to=1)
        assert job.serves(1)
    finally:
        first.send_signal(signal.SIGCONT)
    assert first.wait() == 0
    assert job.versions == [1, 2]
    assert job.serves(1, 2)


@pytest.mark.parametrize(
    ("before", "in_service"),
    [
        ("/receipt", 1),
        ("000002/manifest.json", 1),
        ("CURRENT", 1),
        ("shards.json", 2),
        ("000001/.snowglm/swap.json", 2),
    ],
)
def test_a_killed_call_leaves_a_whole_version_in_service(job, before, in_service):
    job.sections["retrain"]["keep"] = 1
    job.learn(1)
    job.add(2)
    assert start_until("SIGKILL", before, "retrain", job.config).wait() == -signal.SIGKILL
    assert job.serves(*range(1, in_service + 1))
    job()
    assert job.versions == [job.current] == [2]
    assert job.serves(1, 2)


def test_a_killed_first_call_is_completed_with_whatever_has_come_since(job):
    job.add(1)
    assert start_until("SIGKILL", "CURRENT", "retrain", job.config).wait() == -signal.SIGKILL
    job.learn(2)
    assert job.serves(1, 2)


def test_a_lost_record_of_the_inputs_costs_only_time(job):
    job.learn(1)
    (job.output / "shards.json").write_text("{")
    job.learn(2)
    assert job.serves(1, 2)
    assert len(json.loads((job.output / "shards.json").read_text())["seen"]) == 2


def test_the_example_config_runs(tmp_path):
    config, output = ROOT / "configs/flights-retrain.toml", {"run.output": tmp_path / "out"}
    first = {"data.train": ROOT / "data/flights-small/train/part-00.parquet"}
    assert snowglm.retrain(config, settings=output | first).version == "000001"
    result = snowglm.retrain(config, settings=output)
    assert (result.status, result.model.metrics["train"]["examples"]) == ("promoted", 9600)
