import pytest

from gpusched.web.app import make_app


@pytest.fixture
def dashboard():
    """Gives a stack's dashboard without a socket, as if it listened on that address."""
    return lambda stack, address="127.0.0.1": make_app(stack.client._runtime, address).test_client()
