"""Settings, from the environment, then `.env`, then `config.toml` in the home folder."""

import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from dotenv import dotenv_values
from platformdirs import user_data_path
from pydantic import (
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    create_model,
    field_validator,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from gpusched import discovery
from gpusched.discovery.plugins import Capabilities, Names, Words
from gpusched.errors import InputError
from gpusched.settings.providers import Pool, is_secret, provider_fields
from gpusched.settings.providers import variable_of as variable_of
from gpusched.spec.files import naming, read_text
from gpusched.spec.pools import PoolConfig
from gpusched.spec.toml import check_keys
from gpusched.spec.units import parse_duration, parse_money

SECRET_PREFIX = "GPUSCHED_SECRET_"
_FROM_CLIENT = "GPUSCHED_FROM_CLIENT"  # a `Client`'s keyword arguments, for its embedded workers


Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
Total = Annotated[Decimal, BeforeValidator(lambda value: parse_money(value, hourly=False))]
Location = Annotated[str, BeforeValidator(lambda at: str(at) if isinstance(at, Path) else at)]


class _CoreSettings(BaseSettings):
    """The settings that belong to no provider. docs/settings.md describes each one."""

    model_config = SettingsConfigDict(
        env_prefix="GPUSCHED_",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        coerce_numbers_to_str=True,  # local_gpus = [0, 1]
        extra="ignore",
        frozen=True,
        arbitrary_types_allowed=True,  # in a plugin's fields
        defer_build=True,
    )

    home: Path = Field(default_factory=lambda: user_data_path("gpusched"), validate_default=True)
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    storage_url: Location | None = None
    encryption_key: Annotated[SecretStr, Field(min_length=32)] | None = None

    api_url: str | None = None
    api_token: SecretStr | None = None
    api_allow_http: bool = False

    providers: Annotated[Names, NoDecode] = ()
    pools: dict[str, Pool] = Field(default_factory=dict)

    max_concurrent_jobs: int = Field(3, ge=0)
    daily_budget_usd: Total | None = None
    bid_margin: float = Field(0.1, ge=0, le=10)
    max_losses: int = Field(5, ge=1)
    notify_urls: Annotated[Words, NoDecode] = Field((), repr=False)

    retention: Seconds = 30 * 86400
    max_transfer_gb: float = Field(500, gt=0)
    max_log_gb: float = Field(2, gt=0)

    threads: int = Field(16, ge=2)
    log_json: bool = False
    keep_awake: bool = True
    web_basic_auth: SecretStr | None = None

    scan_interval: Seconds = 60
    poll_interval: Seconds = 10
    max_look_interval: Seconds = 300
    lease: Seconds = 30
    provider_timeout: Seconds = 20
    rate_limit_scale: float = Field(1, ge=0)
    listing_grace: Seconds = 60
    boot_timeout: Seconds = 1200
    unreachable_timeout: Seconds = 300
    cooldown: Seconds = 300
    stop_grace: Seconds = 30
    last_fetch: Seconds = 120
    output_grace: Seconds = 600
    dead_man_grace: Seconds = 1800
    park_timeout: Seconds = 3600
    url_lifetime: Annotated[Seconds, Field(le=7 * 86400)] = 3 * 86400
    checkpoint_quiet: Seconds = 5
    reserve_ahead: Seconds = 3600
    teardown_alarm: Seconds = 300
    idle_warning: Seconds = 1800

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        earlier = (init_settings, env_settings, dotenv_settings)
        home = next(filter(None, (source().get("home") for source in earlier)), None)
        config = _read_config(Path(home or user_data_path("gpusched")).expanduser())
        return (*earlier, InitSettingsSource(settings_cls, config))

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @field_validator("pools")
    @classmethod
    def _pool_names(cls, pools: dict[str, PoolConfig]) -> dict[str, PoolConfig]:
        for name in pools:
            if name in discovery.providers() or not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name):
                raise ValueError(f"rename {name!r}: use lower case, and no provider's name")
        return pools

    @property
    def database(self) -> str:
        if self.database_url is None:
            return f"sqlite:///{self.home / 'gpusched.db'}"
        url = self.database_url.get_secret_value()
        return re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", url)

    @property
    def has_database(self) -> bool:
        """False until this computer has an installation of its own."""
        return self.database_url is not None or (self.home / "gpusched.db").exists()

    @property
    def broker(self) -> str:
        return self.broker_url.get_secret_value() if self.broker_url else "filesystem://localhost"

    @property
    def storage(self) -> str:
        return self.storage_url or str(self.home / "artifacts")

    def uses(self, provider: str) -> bool:
        return not self.providers or provider in self.providers

    def capabilities(self, provider: str) -> Capabilities:
        pool = self.pools.get(provider)
        plugin = discovery.pool_types().get(pool.type) if pool else None
        return plugin.capabilities if plugin else discovery.capabilities(provider)

    def has_image_pool(self, among: Collection[str]) -> bool:
        """Whether one of these providers, or any if none is named, is a pool that runs images."""
        return any(self.capabilities(name).pool_runs_images for name in among or self.pools)

    def of_provider(self, name: str) -> dict[str, Any]:
        """The values of the provider's settings, by the field names of its config."""
        fields = discovery.installed().plugins[name].config.model_fields
        return {field: getattr(self, f"{name}_{field}") for field in fields}

    def private_values(self) -> list[str]:
        """The providers' secrets and account names, to be masked in recorded API calls."""
        return [
            str(revealed(value))
            for name, (kind, field) in PROVIDER_FIELDS.items()
            if (value := getattr(self, name)) and (is_secret(kind) or not field.repr)
        ]


PROVIDER_FIELDS = provider_fields(taken=_CoreSettings.model_fields)
_PROVIDER_VARIABLES = tuple(map(variable_of, PROVIDER_FIELDS))
MARKETS = discovery.markets()

if TYPE_CHECKING:

    class Settings(_CoreSettings):
        """With the plugins' settings that code outside their packages reads."""

        local_gpus: tuple[str, ...] = ()
        gcp_project: str | None = None
        gcp_max_price: Decimal | None = None

else:
    Settings = create_model("Settings", __base__=_CoreSettings, **PROVIDER_FIELDS)


def is_unknown(setting: str) -> bool:
    """A broken plugin's settings cannot be checked, so they count as known."""
    is_unchecked = setting.partition("_")[0] in discovery.installed().broken
    return setting not in Settings.model_fields and not is_unchecked


def _read_config(home: Path) -> dict[str, Any]:
    path = home / "config.toml"
    if not os.path.exists(path):
        return {}
    with naming(path):
        text = read_text(path)
        check_keys(text)
        config = tomllib.loads(text)
    if unknown := sorted(filter(is_unknown, config)):
        raise InputError(f"{path}: unknown setting {unknown[0]!r}; see docs/settings.md")
    return config


def env_file() -> Path:
    return Path(os.environ.get("GPUSCHED_ENV_FILE", ".env")).absolute()


def load_settings(**overrides: Any) -> Settings:
    overrides = json.loads(os.environ.get(_FROM_CLIENT, "{}")) | overrides
    try:
        settings = Settings(_env_file=env_file(), **overrides)
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        name = name if "." in name else variable_of(name)
        raise InputError(f"{name}: {problem['msg'].removeprefix('Value error, ')}") from None
    except UnicodeError:
        raise InputError(f"{env_file()} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    except SettingsError:
        raise InputError("GPUSCHED_POOLS: is not JSON; write pools in config.toml") from None
    known, broken = (*discovery.providers(), *settings.pools), discovery.installed().broken
    if unknown := [name for name in settings.providers if name not in (*known, *broken)]:
        raise InputError(f"GPUSCHED_PROVIDERS: no {unknown[0]!r}; choose from {', '.join(known)}")
    return settings


def checked_settings(overrides: Mapping[str, Any]) -> Settings:
    """As `load_settings`, for arguments that a user's program has given."""
    if unknown := sorted(filter(is_unknown, overrides)):
        raise InputError(f"{unknown[0]}: unknown setting; see docs/settings.md")
    return load_settings(**overrides)


def worker_environment(settings: Settings, overrides: Collection[str]) -> dict[str, str]:
    """The environment that gives a process in another folder this process's settings.

    `overrides` names the settings that were passed as arguments. They travel as JSON, because a
    plain variable cannot override `.env` or config.toml with None or an empty value.
    """
    paths = {"home": str(settings.home)}
    if settings.storage_url and "://" not in settings.storage_url:
        paths["storage_url"] = str(Path(settings.storage_url).expanduser().absolute())
    if relative := re.fullmatch(r"sqlite:///([^/].*)", settings.database):
        paths["database_url"] = f"sqlite:///{Path(relative[1]).absolute()}"
    given = settings.model_dump(include=set(overrides) - paths.keys())
    return {
        **os.environ,
        **{variable_of(name): path for name, path in paths.items()},
        _FROM_CLIENT: json.dumps(given, default=lambda value: str(revealed(value))),
        "GPUSCHED_ENV_FILE": str(env_file()),
    }


def revealed(value: Any) -> Any:
    """The value with its secrets in plain text, those inside a pool's table included."""
    if isinstance(value, dict):
        return {name: revealed(each) for name, each in value.items()}
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def file_variables() -> dict[str, str | None]:
    return dotenv_values(env_file(), encoding="utf-8-sig", interpolate=False)


def variables() -> dict[str, str | None]:
    """The variables of `.env`, overridden by the environment."""
    return {**file_variables(), **os.environ}


def job_secrets() -> dict[str, str]:
    """The values that jobs may ask for by name."""
    return {
        name.removeprefix(SECRET_PREFIX): value
        for name, value in variables().items()
        if name.startswith(SECRET_PREFIX) and value is not None
    }


def is_ours(variable: str) -> bool:
    """Whether an environment variable holds one of gpusched's keys, URLs or settings."""
    name = variable.upper()
    return name.startswith(("GPUSCHED_", "CELERY_", "FLOWER_")) or name in (
        *(variable_of(f"{each}_api_key") for each in discovery.installed().broken),
        *_PROVIDER_VARIABLES,
        "DATABASE_URL",
        "REDIS_URL",
    )
