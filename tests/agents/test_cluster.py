"""Against real Ray, on loopback."""

import inspect
import io
import json
import os
import socket
import threading
import zipfile
from pathlib import Path

import psutil
import pytest
import ray
from ray._private.runtime_env import packaging
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
from ray.cluster_utils import Cluster

from lhopt_env.agents import cluster as on_ray
from lhopt_env.agents import train as training
from lhopt_env.agents.cluster import connect, private_head
from lhopt_env.agents.process import WorkerLost, pack, unpack
from lhopt_env.agents.workers import open_workers

# One process of pytest starts the cluster, and no two heads start at once.
pytestmark = pytest.mark.xdist_group("ray")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def submitted(monkeypatch, **runtime_env):
    """What `ray job submit` tells its command."""
    monkeypatch.setenv(RAY_JOB_CONFIG_JSON_ENV_VAR, json.dumps({"runtime_env": runtime_env, "metadata": {}}))


def files_of_the_job():
    """What the nodes fetch as their working directory."""
    package = ray.experimental.internal_kv._internal_kv_get(ray.get_runtime_context().runtime_env["working_dir"])
    return set(zipfile.ZipFile(io.BytesIO(package)).namelist())


def test_rays_private_names_still_control_what_they_are_patched_for():
    """This reads Ray's source and starts nothing."""
    root = Path(ray.__file__).parent
    sources = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*.py")}

    def users(text):
        return {name for name, source in sources.items() if text in source and "_azure" not in name}

    # Only the API server asks for cloud metadata, and only the patched method starts it.
    library = "_common/usage/usage_lib.py"
    assert users(b"get_cloud_from_metadata_requests(") == {library}
    assert users(b"get_cluster_config_to_report(") == {library, "dashboard/modules/usage_stats/usage_stats_head.py"}
    assert users(b"services.start_api_server(") - {"dashboard/head.py"} == {"_private/node.py"}
    assert "services.start_api_server(" in inspect.getsource(ray._private.node.Node.start_api_server)
    assert "if not ray_constants.ENABLE_RAY_CLUSTER:" in inspect.getsource(ray._private.services.get_node_ip_address)


def test_a_local_ray_runs_jobs_passes_their_errors_on_and_starts_no_dashboard(monkeypatch):
    submitted(monkeypatch, working_dir="gcs://_ray_pkg_of_another_cluster.zip")
    with open_workers(1, "local") as workers:
        assert workers.submit(pow, 2, 5).result() == 32
        with pytest.raises(ZeroDivisionError):
            workers.submit(divmod, 1, 0).result()
        children = psutil.Process().children(recursive=True)
        assert not [child for child in children if any(part.endswith("dashboard.py") for part in child.cmdline()[:3])]
        head = next(child for child in children if child.name() == "gcs_server")
        assert all("127.0.0.1" in c.laddr.ip for c in head.net_connections() if c.status == psutil.CONN_LISTEN)


@pytest.mark.slow
def test_training_on_two_nodes_survives_the_loss_of_one(mine, tiny, monkeypatch):
    learn, halfway = training.Training._learn, threading.Event()

    def learn_and_kill(self, batch):
        if self.tally.episodes >= 96 and not halfway.is_set():
            halfway.set()
            cluster.remove_node(second, allow_graceful=True)
            cluster.add_node(num_cpus=1)
        learn(self, batch)

    monkeypatch.setattr(training.Training, "_learn", learn_and_kill)
    with private_head():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            second = cluster.add_node(num_cpus=1)
            # No more than a batch of cohorts is under way, and each node needs one.
            tally = training.train(out="run", episodes=240, ray=cluster.address, **tiny | {"workers": 2, "cohorts": 2})
        finally:
            cluster.shutdown()
    assert tally.episodes == 240
    assert tally.lost_cohorts >= 1


def test_an_address_where_nobody_listens_is_refused_at_once():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="No Ray cluster answers"):
            open_workers(1, f"127.0.0.1:{reserved.getsockname()[1]}").__enter__()


def test_a_folder_too_large_to_copy_is_refused_with_its_cause_until_that_is_listed(mine):
    write(mine, {".gitignore": "data", "data/images": ""})
    os.truncate(mine / "data/images", packaging.GCS_STORAGE_MAX_SIZE)
    with pytest.raises(ValueError, match=r"over the 512 MiB .* 'data' takes at least 512 MiB.*\.rayignore"):
        on_ray._runtime_env(["mine.py:bowl"])
    assert on_ray._runtime_env([f"{mine}/mine.py:bowl", "digits"]) is None
    write(mine, {".rayignore": "data/"})
    assert on_ray._runtime_env(["mine.py:bowl"])["working_dir"] == "."


@pytest.mark.parametrize(
    ("nodes", "count", "expected"),
    [
        ([(16, 0), (4, 2)], None, (4, 1 / 2)),
        ([(8, 2), (8, 2)], 3, (3, 1)),
        # Five GPUs, of which three have no core beside them.
        ([(1, 4), (8, 1)], 5, (5, 1 / 4)),
        ([(1.5, 1), (1.5, 1), (4, 0.5)], None, (2, 1)),
    ],
)
def test_every_worker_has_its_core_and_its_gpu_on_one_node(nodes, count, expected):
    assert on_ray._fit([{"CPU": cpus, "GPU": gpus} for cpus, gpus in nodes], count, needs_gpu=True) == expected


@pytest.mark.slow
class TestOnTwoNodes:
    @pytest.fixture(scope="class")
    @staticmethod
    def address():
        """A head with one core and no GPU, and a node with two cores and a GPU, which Ray only counts."""
        with private_head():
            cluster = Cluster(True, head_node_args={"num_cpus": 1, "num_gpus": 0, "include_dashboard": False})
            try:
                cluster.add_node(num_cpus=2, num_gpus=1)
                yield cluster.address
            finally:
                cluster.shutdown()

    def test_the_nodes_get_what_git_ignores_but_no_environment_or_run(self, address, mine, monkeypatch):
        wanted = {".gitignore": "data\n*.csv", ".rayignore": "keys", "data/x": "", "a.csv": "", "data/runs/y": ""}
        unwanted = (".git/HEAD", "runs/a/b", "keys", "of_job", "env[3]/pyvenv.cfg", "tools/base/conda-meta/history")
        write(mine, wanted | dict.fromkeys(unwanted, ""))
        submitted(monkeypatch, excludes=["of_job"])
        with connect(address, 1, ["mine.py:bowl"], "cpu"):
            assert files_of_the_job() == {"mine.py", *wanted}
        assert "RAY_RUNTIME_ENV_IGNORE_GITIGNORE" not in os.environ

    def test_a_submitted_job_keeps_its_own_directory(self, address, mine, monkeypatch):
        write(mine, {"job/its_own": ""})
        submitted(monkeypatch, working_dir=str(mine / "job"))
        with connect(address, 1, ["mine.py:bowl"], "cpu"):
            assert files_of_the_job() == {"its_own"}

    def test_only_the_cores_beside_a_gpu_count_for_it(self, address):
        with connect(address, None, [], "cuda") as (count, _):
            assert count == 2
            assert on_ray._plan(address, None, "cpu") == (3, 0)
            assert on_ray._plan(address, None, "xpu") == (2, 1 / 2)
            with pytest.raises(ValueError, match="must be 'cuda', not 'cuda:1'"):
                on_ray._plan(address, 1, "cuda:1")

    def test_all_workers_of_a_gpu_start_beside_it_and_one_too_many_is_lost(self, address, mine, monkeypatch):
        write(mine, {".gitignore": "data", "data": "mine"})
        job = pack(lambda: (ray.get_gpu_ids(), Path("data").read_text()), ())
        monkeypatch.setattr(on_ray, "START_SECONDS", 60)
        with connect(address, None, ["mine.py:bowl"], "cuda") as (count, start):
            workers = [start() for _ in range(count)]
            assert [unpack(worker.call(job, 60)) for worker in workers] == [([0], "mine")] * 2
            monkeypatch.setattr(on_ray, "START_SECONDS", 0.1)
            with pytest.raises(WorkerLost, match="no room"):
                start().call(job, 5)

            # For a second run, the cores that this one holds do not count.
            assert on_ray._plan(address, None, "cpu") == (1, 0)
            monkeypatch.setattr(on_ray, "REPORT_SECONDS", 0)
            with pytest.raises(ValueError, match="0 free cores on nodes with a free GPU"):
                on_ray._plan(address, 1, "cuda")
