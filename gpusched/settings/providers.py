"""Turns the plugins' configs into settings."""

from collections.abc import Collection
from typing import Annotated, Any, get_args

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, SecretStr, SerializeAsAny
from pydantic_settings import NoDecode

from gpusched import discovery
from gpusched.spec.pools import PoolConfig


def variable_of(setting: str) -> str:
    return setting.upper() if setting.endswith("_api_key") else f"GPUSCHED_{setting.upper()}"


def provider_fields(taken: Collection[str]) -> dict[str, Any]:
    """Definitions for `create_model`. A required field becomes optional, with the default None."""
    definitions = {}
    for name, plugin in discovery.providers().items():
        fields = {f"{name}_{key}": field for key, field in plugin.config.model_fields.items()}
        if clashes := sorted(fields.keys() & set(taken)):
            discovery.installed().reject(name, f"gpusched already has a setting {clashes[0]}")
            continue
        for setting, field in fields.items():
            kind: Any = Annotated[field.annotation, *field.metadata, NoDecode]
            default: Any = {"default": None if field.is_required() else field.default}
            if field.default_factory:
                default = {"default_factory": field.default_factory}
            alias = AliasChoices(setting) if setting.endswith("_api_key") else None
            definitions[setting] = (
                Annotated[kind | None, NoDecode] if field.is_required() else kind,
                Field(**default, repr=field.repr, validate_default=False, validation_alias=alias),
            )
    return definitions


def is_secret(annotation: Any) -> bool:
    return annotation is SecretStr or any(map(is_secret, get_args(annotation)))


class _BrokenPool(PoolConfig):
    """A pool whose plugin did not load. Its other keys are dropped, since some may be secret."""

    model_config = ConfigDict(extra="ignore")

    type: str


def _typed_pool(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    kind, types = str(table.get("type")), discovery.pool_types()
    if kind in discovery.installed().broken:
        return _BrokenPool(type=kind)
    if kind not in types:
        raise ValueError(f"set type to one of {', '.join(map(repr, types))}")
    return types[kind].config.model_validate(table)


Pool = Annotated[SerializeAsAny[PoolConfig], BeforeValidator(_typed_pool)]
