import pytest


@pytest.fixture
def cluster(sessions):
    """Two executor JVMs of one core each. A killed one is replaced; a failed task is retried."""
    return sessions.get("local-cluster[2,1,1024]", {"spark.deploy.maxExecutorRetries": "-1"})
