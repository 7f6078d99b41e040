"""gpusched's contract tests, on the market and on the pool type."""

import pytest
from gpusched_acme import MARKET, POOL, fake

from gpusched.plugin.testing import ProviderContract, Subject, open_adapter


class TestAcme(ProviderContract):
    @pytest.fixture(params=[MARKET, POOL], ids=lambda plugin: plugin.name)
    def subject(self, request, tmp_path):
        with fake.serving(tmp_path) as service:
            provider = open_adapter(request.param, api_key=service.key, url=service.url)
            yield Subject(provider, count_machines=lambda: len(service.live()))
