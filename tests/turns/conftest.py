import pytest


@pytest.fixture
def server(share_server):
    return share_server("--GpuGuard.take_turns=True")
