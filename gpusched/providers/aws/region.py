"""One region's services, with what is remembered of its catalogue and its spot prices."""

import threading
import time
from collections.abc import Collection

from gpusched.providers.aws import AwsConfig, prices
from gpusched.providers.aws.api import Api
from gpusched.providers.aws.catalogue import Catalogue
from gpusched.providers.aws.credentials import Credentials
from gpusched.providers.base import ProviderContext

SCANS_PER_CATALOGUE = 180  # it takes several calls, and seldom changes


class Region:
    def __init__(
        self, name: str, config: AwsConfig, credentials: Credentials, context: ProviderContext
    ) -> None:
        self.name = name
        self.ec2 = Api("ec2", name, config.url, credentials, context)
        self._ssm = Api("ssm", name, config.url, credentials, context)
        self._pricing = Api("pricing", prices.PRICING_REGION, config.url, credentials, context)
        self._config, self._scan_s = config, context.scan_interval_s
        self._lock = threading.Lock()
        self._catalogue: Catalogue | None = None
        self._catalogue_at = 0.0
        self._spot: prices.SpotPrices = {}
        self._spot_at: dict[str, float] = {}  # by instance type

    def catalogue(self) -> Catalogue:
        with self._lock:
            age_s = time.time() - self._catalogue_at
            if self._catalogue is None or age_s >= self._scan_s * SCANS_PER_CATALOGUE:
                services = self.ec2, self._ssm, self._pricing
                self._catalogue = Catalogue.fetch(self.name, self._config, *services)
                self._catalogue_at = time.time()
            return self._catalogue

    def spot_prices(self, types: Collection[str]) -> prices.SpotPrices:
        """As they are now."""
        self._spot_at |= dict.fromkeys(types, time.time())
        fresh = prices.spot(self.ec2, sorted(types))
        self._spot = self._spot | fresh
        return fresh

    def recent_spot_prices(self, types: Collection[str]) -> prices.SpotPrices:
        """Each type is asked for at most once in a scan interval."""
        since = time.time() - self._scan_s
        self.spot_prices([name for name in types if self._spot_at.get(name, 0) <= since])
        return self._spot
