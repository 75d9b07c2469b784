"""A run's store, on fsspec's local file system. tests/deploy has the same on an S3 server."""

import hashlib
import itertools
import json
import shutil
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import EvictedError, InputError, QuartetError
from quartet.files import seal, unseal
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.config.run_names import RunName
from quartet_coordinator.storage.checkpoints import Checkpoints, RunState
from quartet_coordinator.storage.code import code_digests
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.object_store import ObjectStore, is_stored_name
from quartet_coordinator.storage.provenance import code_changes, record
from quartet_coordinator.storage.restore import OwnStore
from quartet_coordinator.storage.uploader import Uploader
from tests.support.runs import wait_until


def advance(folder, step, keep=2):
    """Leaves what a run leaves when it ends at `step`."""
    checkpoints = Checkpoints(folder.checkpoints, keep)
    (trainer := checkpoints.folder(step) / "trainer").mkdir(parents=True)
    (trainer / "state").write_text(f"state {step}")
    folder.metrics.write_text("".join(f'{{"step": {n + 1}}}\n' for n in range(step)))
    with folder.replacing_model() as model:
        model.mkdir()
        for name in ("config.json", "weights"):
            (model / name).write_text(f"{name} {step}")
    state = RunState(step=step, learner=LearnerState(kl_coef=0), data_fingerprint="")
    checkpoints.manifest(step).write_bytes(seal(state.model_dump()))
    for old in checkpoints.steps[:-keep]:
        shutil.rmtree(checkpoints.folder(old))


def contents(path):
    files = {str(file.relative_to(path)): file for file in path.rglob("*") if file.is_file()}
    return {name: file.read_bytes() for name, file in files.items() if name[0] != "."}


class Place:
    def __init__(self, home, config):
        self.home, self.config, self._numbers = home, config, itertools.count()
        self.path = home / "store"
        self.url, self.folder = f"file://{self.path}", self.new_folder()
        self.folder.path.mkdir()
        self.folder.begin(config)

    def new_folder(self):
        return RunFolder(self.home / str(next(self._numbers)))

    def open(self, folder):
        return OwnStore(self.url, folder, self.new_folder().path)

    def uploading(self, folder=None, patience=0):
        folder = folder or self.folder
        return Uploader(folder, self.open(folder).store, patience).running()

    def upload(self, *steps):
        with self.uploading():
            for step in steps:
                advance(self.folder, step)

    def restored(self):
        own = self.open(folder := self.new_folder())
        own.restore()
        return folder, own


@pytest.fixture
def place(tmp_path, configure):
    return Place(tmp_path, configure())


def test_an_upload_that_is_cut_off_anywhere_leaves_the_old_run_or_the_new(place):
    place.upload(1, 2)
    old = contents(place.folder.path)
    shutil.copytree(place.path, before := place.home / "before")
    advance(place.folder, 3, keep=1)
    new, outcomes = contents(place.folder.path), []
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in new.items()}

    class Killed(BaseException):
        pass

    class Dying:
        """It passes on so many calls, and then leaves half of a file if one is being written."""

        def __init__(self, fs, calls):
            self.fs, self.calls = fs, calls

        def __getattr__(self, name):
            def call(*arguments):
                result = getattr(self.fs, name)(*arguments)
                self.calls -= 1
                if self.calls < 0:
                    if name in ("put_file", "cp_file"):
                        Path(arguments[1]).write_text("half")
                    raise Killed
                return result

            return call

    for calls in itertools.count():
        shutil.rmtree(place.path)
        shutil.copytree(before, place.path)
        (store := ObjectStore(place.url)).refresh()
        store._fs = dying = Dying(store._fs, calls)
        try:
            store.upload(place.folder.path, hashes)
            break
        except Killed:
            outcomes.append([old, new].index(contents(place.restored()[0].path)))
        dying.calls = 10**6
        store.upload(place.folder.path, hashes)
        assert {k: v for k, v in contents(place.path).items() if k != "index.json"} == new
        assert not list(place.path.glob(".staged/*"))
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


def test_a_damaged_checkpoint_is_passed_over_and_uploaded_again(place, capsys):
    place.upload(1, 2)
    (state := place.path / "checkpoints/step-00000002/trainer/state").write_text("state 9")
    folder, own = place.restored()
    assert Checkpoints(folder.checkpoints, 2).steps == [1]
    assert "is not what was uploaded" in capsys.readouterr().out
    with Uploader(folder, own.store, 0).running():
        advance(folder, 2)
    assert state.read_text() == "state 2"

    (place.path / "metrics.jsonl").write_text("")
    with pytest.raises(InputError, match=r"metrics\.jsonl is missing, or is not what was uploaded"):
        place.restored()


def test_a_folder_that_is_behind_is_replaced_and_one_that_is_ahead_is_kept(place):
    place.upload(1)
    other, _ = place.restored()
    with place.uploading(other):
        advance(other, 2)
    place.open(place.folder).restore()
    assert contents(place.folder.path) == contents(other.path)
    assert place.folder.public_id == other.public_id
    advance(place.folder, 3)
    place.open(place.folder).restore()
    assert Checkpoints(place.folder.checkpoints, 2).steps == [2, 3]


def test_another_runs_store_is_refused(place, configure):
    place.upload(1)
    before = contents(place.path)
    with pytest.raises(InputError, match=r"run\.seed was 0, and is now 1"):
        place.open(place.new_folder()).check(configure("run.seed=1"))
    advance(twin := place.new_folder(), 5)
    with pytest.raises(InputError, match="holds another run"):
        place.open(twin)
    assert contents(place.path) == before


def test_the_older_of_two_coordinators_stops_writing(place):
    place.upload(1)
    with pytest.raises(EvictedError), place.uploading():
        other, _ = place.restored()
        with place.uploading(other):
            advance(other, 2)
        advance(place.folder, 3)
        wait_until(lambda: place.folder.eviction, 20)
    assert contents(place.restored()[0].path) == contents(other.path)


def test_an_outage_is_waited_for(place):
    def cut_off():
        place.path.rename(place.home / "away")
        place.path.write_text("not a folder")

    def mend():
        place.path.unlink()
        (place.home / "away").rename(place.path)

    place.upload(1)
    uploading = place.uploading()
    with pytest.raises(QuartetError, match="The same command uploads it"), uploading:
        cut_off()
        advance(place.folder, 2)
    mend()
    with place.uploading(patience=60):
        cut_off()
        advance(place.folder, 3)
        threading.Timer(0.3, mend).start()
    assert contents(place.restored()[0].path) == contents(place.folder.path)


def test_no_secret_is_uploaded_and_nobody_elses_object_is_removed(place, configure):
    place.folder.begin(configure("rewards=[{url='https://host/score?k=secret&token=secret'}]"))
    for name in (".lock", ".control.json", "logs/reward.log", "services.json", "notes.txt"):
        (place.folder.path / name).write_text("secret")
    place.upload(1)
    (place.path / "results.csv").write_text("mine")
    place.upload(2, 3)
    stored = [path.read_bytes() for path in place.path.rglob("*") if path.is_file()]
    assert b"mine" in stored
    assert not any(b"secret" in data for data in stored)


@pytest.mark.parametrize("key", ["run.store", "run.branch_from", "model.name"])
@pytest.mark.parametrize("url", ["s3://id:secret@b/r", "s3://id:sec/secret@b", "s3://b/r?k=secret"])
def test_a_url_with_a_key_is_refused_and_not_shown(configure, key, url):
    with pytest.raises(InputError, match="should be a plain URL") as refusal:
        configure(f"{key}={url}")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("name", ["../out", "/out", "model/../../out", ".lock", "reward.py"])
def test_an_index_cannot_name_other_files(place, name):
    place.upload(1)
    index = unseal((place.path / "index.json").read_bytes())
    index["files"][name] = index["files"]["metrics.jsonl"]
    (place.path / "index.json").write_bytes(seal(index))
    with pytest.raises(InputError, match=r"index\.json is damaged"):
        place.restored()


@given(st.lists(st.sampled_from(["model", "input-models", "..", ".", "", "a", "\n", "\\", "a.b"])))
def test_a_stored_name_stays_in_the_folder(parts):
    if is_stored_name(name := "/".join(parts)):
        assert str(Path("/run", name).resolve()) == f"/run/{name}"


@given(st.text("ab/.-:", min_size=1).filter(lambda run: run[-1] != "/"), st.integers(0, 10**8 - 1))
def test_each_way_to_name_a_checkpoint_gives_the_same(run, step):
    names = f"{run}@{step}", f"{run}/@{step}", f"{run}/checkpoints/step-{step:08}/"
    assert set(map(RunName.parse, names)) == {RunName(run, step)}
    assert RunName.parse(f"{run}/") == RunName(run)


def test_code_that_moved_is_still_checked(tmp_path, configure):
    configs = []
    for home in (tmp_path / name for name in "abc"):
        home.mkdir()
        (home / "reward.py").write_text("import helper\ndef score(p, r, l): return 0\n")
        (home / "helper.py").write_text("edited = True" if home.name == "c" else "")
        configs.append(configure(f"rewards=[{{function='{home}/reward.py:score'}}]"))
    (folder := RunFolder(tmp_path / "run")).path.mkdir()
    folder.begin(configs[0])
    record(folder, 0, {"code": code_digests(configs[0])})
    advance(folder, 1)
    for config, edited in zip(configs[1:], [[], [str(tmp_path / "c/helper.py")]], strict=True):
        folder.check(config)
        moves = folder.moves(config)
        assert code_changes(folder, 1, code_digests(config), accept=True, moves=moves) == edited
        assert moves.undone(config.model_dump()) == configs[0].model_dump()
        folder.begin(config)
    assert len(json.loads((folder.path / "moves.json").read_text())) == 2
