"""Against real Ray, on loopback."""

import inspect
import socket
import threading
from pathlib import Path

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from lhopt_env.agents import train as training
from lhopt_env.agents.cluster import private_head
from lhopt_env.agents.workers import open_workers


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


def test_a_local_ray_runs_jobs_passes_their_errors_on_and_starts_no_dashboard():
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
            tally = training.train(out="run", episodes=240, ray=cluster.address, **tiny | {"workers": 2})
        finally:
            cluster.shutdown()
    assert tally.episodes == 240
    assert tally.lost_cohorts >= 1


def test_an_address_where_nobody_listens_is_refused_at_once():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="No Ray cluster answers"):
            open_workers(1, f"127.0.0.1:{reserved.getsockname()[1]}").__enter__()
