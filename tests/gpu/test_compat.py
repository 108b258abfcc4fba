"""The private names that only NCCL's backends have."""

import pytest
from harness.gpus import selecting
from test_compat import ENTRY

pytestmark = pytest.mark.gpu


def test_the_fields_of_nccls_recorder(run, backend):
    source = ENTRY.format(backend="nccl", device="int(os.environ['LOCAL_RANK'])")
    run(source, env=selecting(backend), TRANSPORT="native").assert_healthy()
