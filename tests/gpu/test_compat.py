"""The private names that only NCCL's backends have."""

import pytest
from compat.test_compat import ENTRY
from harness.gpus import selecting

pytestmark = pytest.mark.gpu


@pytest.mark.core
def test_the_fields_of_nccls_recorder(run, backend):
    source = ENTRY.format(backend="nccl", device="int(os.environ['LOCAL_RANK'])")
    run(source, env=selecting(backend), TRANSPORT="native").assert_healthy()
