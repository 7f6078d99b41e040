"""GPU slots on one host, for local GPUs and SSH pools alike."""

from collections import Counter
from collections.abc import Sequence

from gpusched.errors import InputError
from gpusched.placement.offer import Offer
from gpusched.spec.pools import MAX_SLOTS, slot_devices


def host_offers(provider: str, host: str, slots: Sequence[str]) -> list[Offer]:
    """The nth use of a device claims `HOST:DEVICE#n`, whichever list of slots it comes from."""
    if len(slots) > MAX_SLOTS:
        raise InputError(f"{len(slots)} GPU slots are too many: give at most {MAX_SLOTS}")
    uses: Counter[str] = Counter()
    offers = []
    for slot in slots:
        devices = slot_devices(slot)
        taken = devices or ["cpu"]
        uses.update(taken)
        shares = [f"{device}#{uses[device]}" for device in taken]
        offers.append(
            Offer(
                provider=provider,
                id=f"{host}:{','.join(shares)}",
                rental=False,
                gpu=None,
                gpu_count=len(devices),
                claims=tuple(f"{host}:{share}" for share in shares),
                details={"slot": slot},
            )
        )
    return offers


def slot_environment(slot: str) -> dict[str, str]:
    if not slot:
        return {}
    # In this order CUDA numbers the GPUs as nvidia-smi does.
    return {"CUDA_VISIBLE_DEVICES": slot, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
