"""Settings, from the environment, then `.env`, then `config.toml` in the home folder."""

import json
import os
import re
import tomllib
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from dotenv import dotenv_values
from platformdirs import user_data_path
from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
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

from gpusched.errors import InputError
from gpusched.spec.files import naming, read_text
from gpusched.spec.pools import Pool, slot_devices
from gpusched.spec.toml import check_keys
from gpusched.spec.units import parse_duration, parse_money

MARKETS = ("vast", "runpod", "clore", "shadeform", "gcp")
KEY_VARIABLES = ("VAST_API_KEY", "RUNPOD_API_KEY", "CLORE_API_KEY", "SHADEFORM_API_KEY")
SECRET_PREFIX = "GPUSCHED_SECRET_"
_FROM_CLIENT = "GPUSCHED_FROM_CLIENT"  # a `Client`'s keyword arguments, for its embedded workers


def _split(separator: str) -> BeforeValidator:
    return BeforeValidator(
        lambda value: re.findall(f"[^{separator}]+", value) if isinstance(value, str) else value
    )


def _origin_only(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.netloc or parts.path.strip("/"):
        raise ValueError("give the scheme and host without a path, such as https://example.com")
    return url.rstrip("/")


def _header_safe(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key has no spaces or special characters; copy it again")
    return SecretStr(text)


def _key_field(market: str) -> Any:
    return Field(None, validation_alias=AliasChoices(f"{market}_api_key"))


Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
Rate = Annotated[Decimal, BeforeValidator(parse_money)]
Total = Annotated[Decimal, BeforeValidator(lambda value: parse_money(value, hourly=False))]
Words = Annotated[tuple[str, ...], NoDecode, _split(r"\s")]
Names = Annotated[tuple[str, ...], NoDecode, _split(r"\s,")]
SubmitContext = Annotated[str, AfterValidator(_origin_only)]
Location = Annotated[str, BeforeValidator(lambda at: str(at) if isinstance(at, Path) else at)]
Key = Annotated[SecretStr, AfterValidator(_header_safe)]


class Settings(BaseSettings):
    """docs/settings.md describes each one."""

    model_config = SettingsConfigDict(
        env_prefix="GPUSCHED_",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        coerce_numbers_to_str=True,  # local_gpus = [0, 1]
        extra="ignore",
        frozen=True,
    )

    home: Path = Field(default_factory=lambda: user_data_path("gpusched"), validate_default=True)
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    storage_url: Location | None = None

    vast_api_key: Key | None = _key_field("vast")
    runpod_api_key: Key | None = _key_field("runpod")
    clore_api_key: Key | None = _key_field("clore")
    shadeform_api_key: Key | None = _key_field("shadeform")
    vast_url: SubmitContext = "https://console.vast.ai"
    runpod_url: SubmitContext = "https://api.runpod.io"
    clore_url: SubmitContext = "https://api.clore.ai"
    shadeform_url: SubmitContext = "https://api.shadeform.ai"
    gcp_url: SubmitContext = "https://compute.googleapis.com"
    gcp_billing_url: SubmitContext = "https://cloudbilling.googleapis.com"
    gcp_project: str | None = None
    gcp_zones: Names = ("us-central1-a", "us-central1-b", "us-central1-c")
    gcp_image: str = (
        "projects/deeplearning-platform-release/global/images/family/"
        "common-cu129-ubuntu-2404-nvidia-580"
    )
    gcp_access_token: Key | None = None
    gcp_max_price: Rate | None = None

    providers: Names = ()
    local_gpus: Words = ()
    pools: dict[str, Pool] = Field(default_factory=dict)

    max_concurrent_jobs: int = Field(3, ge=0)
    daily_budget_usd: Total | None = None
    bid_margin: float = Field(0.1, ge=0, le=10)
    max_losses: int = Field(5, ge=1)
    notify_urls: Words = Field((), repr=False)

    retention: Seconds = 30 * 86400
    max_transfer_gb: float = Field(500, gt=0)
    max_log_gb: float = Field(2, gt=0)

    threads: int = Field(16, ge=2)
    log_json: bool = False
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
    checkpoint_quiet: Seconds = 5
    reserve_ahead: Seconds = 3600
    teardown_alarm: Seconds = 300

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

    @field_validator("local_gpus")
    @classmethod
    def _slots(cls, slots: tuple[str, ...]) -> tuple[str, ...]:
        for slot in () if slots == ("auto",) else slots:
            slot_devices(slot)
        return slots

    @field_validator("pools")
    @classmethod
    def _pool_names(cls, pools: dict[str, Pool]) -> dict[str, Pool]:
        for name in pools:
            if name in (*MARKETS, "local") or not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name):
                raise ValueError(f"rename {name!r}: use lower case, and no provider's name")
        return pools

    @property
    def database(self) -> str:
        if self.database_url is None:
            return f"sqlite:///{self.home / 'gpusched.db'}"
        url = self.database_url.get_secret_value()
        return re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", url)

    @property
    def broker(self) -> str:
        return self.broker_url.get_secret_value() if self.broker_url else "filesystem://localhost"

    @property
    def storage(self) -> str:
        return self.storage_url or str(self.home / "artifacts")

    def uses(self, provider: str) -> bool:
        return not self.providers or provider in self.providers


def _read_config(home: Path) -> dict[str, Any]:
    path = home / "config.toml"
    if not os.path.exists(path):
        return {}
    with naming(path):
        text = read_text(path)
        check_keys(text)
        config = tomllib.loads(text)
    if unknown := sorted(config.keys() - Settings.model_fields.keys()):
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
    known = (*MARKETS, "local", *settings.pools)
    if unknown := [name for name in settings.providers if name not in known]:
        raise InputError(f"GPUSCHED_PROVIDERS: no {unknown[0]!r}; choose from {', '.join(known)}")
    return settings


def variable_of(setting: str) -> str:
    return setting.upper() if setting.endswith("_api_key") else f"GPUSCHED_{setting.upper()}"


def worker_environment(settings: Settings, overrides: Collection[str]) -> dict[str, str]:
    """Gives a process in another folder the settings that this one has.

    `overrides` names those that came as arguments. They go as JSON, since a variable of their own
    could not say "none" or "empty" over what `.env` and config.toml say.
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
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def file_variables() -> dict[str, str | None]:
    return dotenv_values(env_file(), encoding="utf-8-sig", interpolate=False)


def variables() -> dict[str, str | None]:
    """Those of the environment, over those of `.env`."""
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
        *KEY_VARIABLES,
        "DATABASE_URL",
        "REDIS_URL",
    )
