"""Opens providers from their settings. An adapter is imported only when it is opened."""

from pydantic import BaseModel, ValidationError

from gpusched import discovery
from gpusched.discovery.plugins import Plugin
from gpusched.errors import GpuschedError
from gpusched.providers.base import AuthError, Provider, ProviderContext, ProviderError
from gpusched.providers.rate_limits import NoRateLimiter, RateLimiter
from gpusched.settings import Settings, variable_of
from gpusched.spec.pools import PoolConfig


def _required(name: str) -> list[str]:
    fields = discovery.installed().plugins[name].config.model_fields
    return [f"{name}_{key}" for key, field in fields.items() if field.is_required()]


def credential_name(market: str) -> str:
    """The variables that must be set before the market is used."""
    return " and ".join(map(variable_of, _required(market)))


def has_credentials(settings: Settings, market: str) -> bool:
    return all(getattr(settings, name) not in (None, "") for name in _required(market))


def open_provider(name: str, settings: Settings, limiter: RateLimiter) -> Provider | None:
    """None for a market without credentials, and for a name that the settings do not know."""
    if name in settings.pools:
        return open_pool(name, settings.pools[name], settings, limiter)
    if name not in discovery.providers() and name not in discovery.installed().broken:
        return None
    plugin = _plugin(name)
    if not has_credentials(settings, name):
        return None
    try:
        config = plugin.config.model_validate(settings.of_provider(name))
    except ValidationError as error:
        raise AuthError(f"the settings of {name} are wrong: {error.errors()[0]['msg']}") from None
    return _open(plugin, name, config, settings, limiter)


def open_pool(
    name: str,
    pool: PoolConfig,
    settings: Settings | None = None,
    limiter: RateLimiter | None = None,
) -> Provider:
    settings = settings or Settings.model_construct()
    return _open(_plugin(pool.type), name, pool, settings, limiter or NoRateLimiter())


def _plugin(name: str) -> Plugin:
    if problem := discovery.installed().broken.get(name):
        raise AuthError(problem)
    return discovery.installed().plugins[name]


def _open(
    plugin: Plugin, name: str, config: BaseModel, settings: Settings, limiter: RateLimiter
) -> Provider:
    context = ProviderContext(
        name=name,
        limiter=limiter,
        timeout_s=settings.provider_timeout,
        scan_interval_s=settings.scan_interval,
        home=settings.home,
    )
    try:
        provider: Provider = plugin.adapter(config, context)
        provider.name, provider.capabilities = name, plugin.capabilities
    except (GpuschedError, ProviderError):
        raise
    except (Exception, SystemExit) as error:
        # Only an ImportError is quoted, since another error might repeat a secret.
        cause = f"{type(error).__name__}{f': {error}' if isinstance(error, ImportError) else ''}"
        raise AuthError(f"the provider plugin {plugin.name} failed to start ({cause})") from None
    return provider
