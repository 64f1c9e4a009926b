from tests.exactness.conftest import heard, one_thread  # noqa: F401
