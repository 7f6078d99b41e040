"""The calls to Acme's API, and the way into its machines."""

import os
from decimal import Decimal

from pydantic import BaseModel, RootModel

from gpusched.plugin import (
    Access,
    ApiClient,
    CreateResult,
    Machine,
    Offer,
    OfferUnavailable,
    PluginTarget,
    Provider,
    ScanResult,
    StopCause,
    Transport,
)


class MachineType(BaseModel):
    id: str
    gpu: str
    usd_per_hour: Decimal


class Instance(BaseModel):
    id: str
    label: str
    home: str
    preempted: bool

    def machine(self):
        if self.preempted:
            return Machine(id=self.id, state="gone", billing="none", stop_cause=StopCause.PREEMPTED)
        target = PluginTarget(transport="acme", options={"home": self.home})
        return Machine(id=self.id, state="running", label=self.label, access=Access(plugin=target))


class Acme(Provider):
    def __init__(self, config, context):
        headers = {"Authorization": f"Bearer {config.api_key.get_secret_value()}"}
        self._api = ApiClient(context.name, config.url, headers, context.limiter, context.timeout_s)

    def _call(self, method, path, **options):
        return self._api.call(method, path, bucket="all", gap_s=0.1, **options)

    def offers(self, queries):
        types = self._api.read(RootModel[list[MachineType]], self._call("GET", "/types")).root
        rents = self.capabilities.rents
        return ScanResult(
            [
                Offer(
                    provider=self.name,
                    id=each.id,
                    rental=rents,
                    gpu=each.gpu,
                    gpu_count=1,
                    rent_usd_per_hour=each.usd_per_hour if rents else Decimal(0),
                    claims=(each.id,),
                )
                for each in types
            ]
        )

    def create(self, purchase):
        # The service's own timer ends the machine if no worker ever does.
        body = {"label": purchase.label, "end_within_s": purchase.end_within_s}
        response = self._call("POST", "/instances", json=body)
        if response.status_code == 409:
            raise OfferUnavailable(f"{self.name} has no free machine")
        instance = self._api.read(Instance, response)
        return CreateResult(instance.id, instance.machine())

    def machines(self):
        listing = self._api.read(RootModel[list[Instance]], self._call("GET", "/instances"))
        return [instance.machine() for instance in listing.root]

    def machine(self, machine_id):
        gone = Machine(id=machine_id, state="gone", billing="none")
        return next((each for each in self.machines() if each.id == machine_id), gone)

    def terminate(self, machine_id):
        self._api.check(self._call("DELETE", f"/instances/{machine_id}", urgent=True))
        return True


class AcmeExec(Transport):
    """A real one would run something like `acme exec ID -- COMMAND`."""

    name = "acme exec"

    def __init__(self, options):
        self._home = options["home"]

    def argv(self, command, *, terminal=False):
        variables = [f"HOME={self._home}", f"PATH={os.defpath}"]
        return ["env", "-i", *variables, "sh", "-c", 'cd && exec "$@"', "sh", *command]
