"""Opens providers from their settings. An adapter is imported only when it is opened."""

from pydantic import BaseModel, ValidationError

from gpusched import discovery
from gpusched.discovery.plugins import Plugin
from gpusched.errors import GpuschedError
from gpusched.providers.base import AuthError, Provider, ProviderContext, ProviderError, fingerprint
from gpusched.providers.rate_limits import NoRateLimiter, RateLimiter
from gpusched.settings import MARKETS, Settings, revealed, variable_of
from gpusched.spec.pools import PoolConfig
from gpusched.text import one_line


def _required(name: str) -> list[str]:
    fields = discovery.installed().plugins[name].config.model_fields
    return [f"{name}_{key}" for key, field in fields.items() if field.is_required()]


def credential_name(market: str) -> str:
    """The variables that must be set before the market is used."""
    return " and ".join(map(variable_of, _required(market)))


def explained(name: str, error: ProviderError) -> str:
    """The error in one line. A market's refusal of our key names the setting to check."""
    setting = credential_name(name) if name in MARKETS else None
    if isinstance(error, AuthError) and setting and setting not in str(error):
        return f"{name} refused the credentials; check {setting} ({one_line(str(error))})"
    return one_line(str(error))


def has_credentials(settings: Settings, market: str) -> bool:
    return all(getattr(settings, name) not in (None, "") for name in _required(market))


def open_provider(name: str, settings: Settings, limiter: RateLimiter) -> Provider | None:
    """None for a market without credentials, and for a name that the settings do not know."""
    if name in settings.pools:
        pool = settings.pools[name]
        return open_adapter(_plugin(pool.type), name, pool, settings, limiter)
    if name not in discovery.providers() and name not in discovery.installed().broken:
        return None
    plugin = _plugin(name)
    if not has_credentials(settings, name):
        return None
    try:
        config = plugin.config.model_validate(settings.of_provider(name))
    except ValidationError as error:
        raise AuthError(f"the settings of {name} are wrong: {error.errors()[0]['msg']}") from None
    provider = open_adapter(plugin, name, config, settings, limiter)
    if plugin.capabilities.rents and not provider.account:
        credentials = [revealed(getattr(settings, each)) for each in _required(name)]
        provider.account = fingerprint(ascii(credentials))
    return provider


def open_pool(name: str, pool: PoolConfig) -> Provider:
    """A pool that came with a job, and so is not in the settings."""
    return open_adapter(_plugin(pool.type), name, pool)


def _plugin(name: str) -> Plugin:
    if problem := discovery.installed().broken.get(name):
        raise AuthError(problem)
    return discovery.installed().plugins[name]


def open_adapter(
    plugin: Plugin,
    name: str,
    config: BaseModel,
    settings: Settings | None = None,
    limiter: RateLimiter | None = None,
) -> Provider:
    settings = settings or Settings.model_construct()
    context = ProviderContext(
        name=name,
        limiter=limiter or NoRateLimiter(),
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
