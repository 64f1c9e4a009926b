import pytest

from tests.support import frame, make_rows


@pytest.fixture
def df(spark):
    """22 rows: at batch 7, three full steps and one in which two of three workers are idle."""
    return frame(spark, make_rows())
