"""Recognises an instance's machine in the listing of a provider that has no labels."""

from gpusched.providers.base import Machine
from gpusched.settings import Settings
from gpusched.spec import JobSpec
from gpusched.store.models import Instance

CLOCK_SKEW_S = 120  # between the provider's clock and ours


def looks_like(instance: Instance, machine: Machine) -> bool:
    """Whether the machine is on the offer's server, and is new since the create call was sent."""
    sent_at = instance.create_sent_at or 0
    return (
        machine.state != "gone"
        and machine.offer_id == instance.offer_id
        and machine.id not in (instance.earlier_machines or ())
        and (machine.created_at or sent_at) >= sent_at - CLOCK_SKEW_S
    )


def has_image(spec: JobSpec, machine: Machine) -> bool:
    """A machine with another image is reported to the user, and never adopted."""
    return machine.image is None or _short_name(machine.image) == _short_name(spec.image)


def _short_name(image: str) -> str:
    return image.removeprefix("docker.io/").removeprefix("library/").removesuffix(":latest")


def came_in_time(settings: Settings, instance: Instance, machine: Machine) -> bool:
    """A machine made much later may be the user's own, so it is reported and never adopted."""
    done_at = instance.create_done_at or instance.create_sent_at or 0
    return (machine.created_at or 0) <= done_at + settings.listing_grace + CLOCK_SKEW_S
