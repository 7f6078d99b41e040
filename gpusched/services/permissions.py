"""What a member's job may ask of the installation's own credentials and machines."""

from gpusched.artifacts import input_files, sources, url_grants
from gpusched.artifacts.bucket import without_credentials
from gpusched.errors import Forbidden
from gpusched.placement.matching import closed_pool
from gpusched.runtime import Runtime
from gpusched.settings import MARKETS
from gpusched.spec import JobSpec

_ASK = "an admin can allow that with `gpusched users set {name} --{flag} ...`"


def check(runtime: Runtime, spec: JobSpec) -> None:
    """Raises Forbidden. Pools and secrets are checked again when the job is placed and started."""
    if (actor := runtime.actor).is_admin:
        return
    for name in spec.providers:
        if name not in MARKETS and not actor.may_use("pools", name):
            raise Forbidden(f"providers: {closed_pool(name, actor.name)}")
    if spec.volume and not actor.may_use("volumes", spec.volume):
        ask = _ASK.format(name=actor.name, flag="volumes")
        raise Forbidden(f"volume: {spec.volume} may hold other people's data; {ask}")
    for rule in filter(input_files.stays_at_source, spec.own_inputs):
        if not _is_allowed(runtime, rule.src) and not sources.is_public_on_the_hub(rule.src):
            raise _refusal(runtime, "inputs", rule.src, ", or you can download it in setup")
    for rule in spec.exports:
        if not _is_allowed(runtime, rule.dst or ""):
            raise _refusal(runtime, "outputs", rule.dst or "", "")


def _refusal(runtime: Runtime, field: str, url: str, or_else: str) -> Forbidden:
    ask = _ASK.format(name=runtime.actor.name, flag="urls")
    return Forbidden(
        f"{field}: the server would reach {without_credentials(url)} with its own keys and from"
        f" its own network; {ask}{or_else}"
    )


def _is_allowed(runtime: Runtime, url: str) -> bool:
    return url_grants.allows(runtime.actor, runtime.settings.storage, url)
