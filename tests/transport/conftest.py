import pytest


@pytest.fixture(scope="module")
def cluster(offline_home):
    """Two local Ray nodes with a CPU each. They start in another folder than the tests work in."""
    from ray.cluster_utils import Cluster  # slow to import

    cluster, small = Cluster(), {"num_cpus": 1, "object_store_memory": 80_000_000}
    cluster.add_node(include_dashboard=False, **small)
    cluster.second = cluster.add_node(**small)
    yield cluster
    cluster.shutdown()
