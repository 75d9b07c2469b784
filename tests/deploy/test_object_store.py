"""`run.store` against SeaweedFS, in a network namespace that has no route to anywhere else."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.hosts import Network
from tests.support.runs import Run, read_lines, timeless, wait_until
from tests.support.services import TOKEN

pytestmark = pytest.mark.deploy
SECRET, SERVER, GATE = "the-secret-of-the-bucket", 8333, 9000
VARIABLES = {
    "AWS_ACCESS_KEY_ID": "writer",
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{GATE}",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_MAX_ATTEMPTS": "1",
    "QUARTET_TOKEN": TOKEN,
}
SERVICES = {"trainer": "127.0.0.1:7102", "rollout": ["127.0.0.1:7101"]}
REWARD = """
from letter import LETTER

def score(prompt, response, label):
    return response.count(LETTER)
"""
SETTINGS = [
    *("rewards=[{function='reward.py:score'}]", "train.kl_coef=0", "train.steps=8"),
    *("train.checkpoint_every=2", "data.held_out=1", "eval.every=2", "model.name=base"),
    "eval.rewards=[{function='reward.py:score', name='watched'}]",
]


class Site:
    def __init__(self, network, weed, model):
        self.folder, self.model = network.folder, model
        self.host = host = network.host("machine")
        host.environment |= VARIABLES
        users = {"writer": ["Admin"], "reader": ["Read", "List"]}
        identities = [
            {"name": n, "credentials": [{"accessKey": n, "secretKey": SECRET}], "actions": actions}
            for n, actions in users.items()
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        host.start(
            *(weed, "server", "-master.telemetry=false", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-dir=/srv", "-master.volumeSizeLimitMB=256", "-volume.max=30", "-s3"),
            *(f"-s3.config={self.folder}/s3.json", "-s3.port.iceberg=0"),
            *("-s3.localSocket=/srv/s3.sock", "-filer.localSocket=/srv/filer.sock"),
        )
        host.start(
            sys.executable, Path(__file__).parents[1] / "support/gate.py", GATE, SERVER, self.folder
        )
        host.start(
            "quartet", "serve", "trainer", "--listen=127.0.0.1:7102", f"--root={self.folder}"
        )
        host.start("quartet", "serve", "rollout", "--listen=127.0.0.1:7101")
        wait_until(lambda: f"127.0.0.1:{SERVER}" in host.listeners(), pause=0.2)
        self.s3("fs.mkdir('team') or fs.pipe_file('team/notes/todo.txt', b'mine')")

    def s3(self, expression):
        """Evaluates it with plain s3fs, past the gate."""
        code = f"import json, s3fs; fs = s3fs.S3FileSystem(); print(json.dumps({expression}))"
        direct = f"http://127.0.0.1:{SERVER}"
        return json.loads(self.host.run(sys.executable, "-c", code, AWS_ENDPOINT_URL=direct).stdout)

    def machine(self, name):
        """Another disk, with its own copies of the data, the code and the model."""
        run = Run(self.folder / name, "base", SERVICES)
        shutil.copytree(self.model, run.home / "base")
        (run.home / "reward.py").write_text(REWARD)
        (run.home / "letter.py").write_text("LETTER = 'a'\n")
        run.prefix = self.host.enter(run.home)
        run.environment = self.host.environment | {"HOME": str(run.home)}
        return run


@pytest.fixture(scope="module")
def site(tmp_path_factory, tool, tiny):
    weed = tool("weed")
    with Network(tmp_path_factory.mktemp("site")) as network:
        yield Site(network, weed, tiny())


def test_a_run_killed_in_mid_upload_resumes_on_an_empty_disk(site):
    settings = [*SETTINGS, "run.store=s3://team/killed"]
    whole, first = site.machine("whole").train(*SETTINGS), site.machine("first")
    first.train(*settings, "train.steps=4")
    (site.folder / "stall").write_text("step-00000008/trainer/state-")
    process = first.start(*settings, "train.keep_checkpoints=1")
    wait_until(lambda: (site.folder / "stalled").exists() or process.poll() is not None)
    # The upload does not hold up the run, and the run does not end without it.
    wait_until(
        lambda: json.loads((first.dir / "checkpoints/step-00000008/manifest.json").read_text())[
            "exported"
        ]
    )
    assert process.poll() is None
    process.kill()
    assert "The model is in" not in process.communicate()[0]
    (site.folder / "stall").unlink()
    shutil.rmtree(first.home)
    manifests = site.s3("fs.glob('team/killed/checkpoints/*/manifest.json')")
    assert manifests
    assert not any("step-00000008" in name for name in manifests)

    second = site.machine("second")
    assert "resuming after step" in second.train(*settings, "--dry-run").stdout
    assert not second.dir.exists()
    assert "resuming after step" in second.train(*settings).stdout
    assert second.weights == whole.weights
    assert timeless(second.metrics) == timeless(whole.metrics)
    assert second.samples == whole.samples
    assert len({e["conditions"] for e in read_lines(second.dir / "evaluations.jsonl")}) == 1

    site.s3(f"fs.get('team/killed', '{site.folder}/copy', recursive=True) and None")
    stored = {p.relative_to(site.folder / "copy"): p for p in (site.folder / "copy").rglob("*")}
    assert stored[Path("model/model.safetensors")].read_bytes() == whole.weights
    assert {p.name for p in stored if p.parent.name == "checkpoints"} == {
        p.name for p in (second.dir / "checkpoints").iterdir()
    }
    files = {name: path.read_bytes() for name, path in stored.items() if path.is_file()}
    assert not [name for name in files if str(name).startswith((".", "logs"))]
    secrets = SECRET, TOKEN, (second.dir / ".lock").read_text()[:32]
    assert not [s for s in secrets for content in files.values() if s.encode() in content]


def test_an_outage_loses_nothing_and_a_stored_run_is_a_parent_and_a_model(site):
    run, settings = site.machine("outage"), [*SETTINGS, "run.store=s3://team/outage"]
    process = run.start(*settings, "train.steps=40", "services.patience=0")
    run.wait_for_step(process, 1)
    (site.folder / "closed").touch()
    shown, errors = process.communicate()
    (site.folder / "closed").unlink()
    assert (process.returncode, run.step) == (1, 40), shown + errors
    assert "The same command uploads it" in errors
    assert "s3://team/outage/model" in run.train(*settings, "train.steps=40").stdout

    branch = site.machine("branch")
    again = "run.branch_from=s3://team/outage@38", "train.steps=40"
    branch.train(*SETTINGS, *again, "model.reference=s3://team/outage")
    assert branch.weights == run.weights
    assert (branch.dir / "input-models/outage/model.safetensors").read_bytes() == run.weights


LARGE = """
from pathlib import Path
from quartet_coordinator.storage.object_store import ObjectStore, sha256_of

(path := Path("model/weights")).parent.mkdir()
(store := ObjectStore("s3://team/large")).take("0" * 16)
for byte in (b"1", b"2"):
    path.write_bytes(byte * (101 << 20))
    store.upload(Path(), {"model/weights": sha256_of(path)})
store.download("model/weights", Path("copy"))
assert Path("copy").read_bytes() == path.read_bytes()
"""


def test_a_file_that_goes_in_parts_can_be_replaced(site):
    site.host.run(sys.executable, "-c", LARGE, AWS_ENDPOINT_URL=f"http://127.0.0.1:{SERVER}")
    assert site.s3("fs.find('team/large')") == ["team/large/index.json", "team/large/model/weights"]


@pytest.mark.parametrize(
    ("store", "variables", "reason"),
    [
        ("team/new", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "cannot read s3://team/new"),
        ("team/new", {"AWS_ACCESS_KEY_ID": "reader"}, "cannot write to s3://team/new"),
        ("taem/new", {}, "the bucket taem of run.store does not exist"),
        ("team/notes", {}, "holds files that are not a run's"),
    ],
)
def test_the_dry_run_finds_a_store_that_cannot_be_used(site, tmp_path, store, variables, reason):
    run = site.machine(tmp_path.name)
    run.environment |= variables
    assert reason in run.train(*SETTINGS, f"run.store=s3://{store}", "--dry-run", status=2).stderr
