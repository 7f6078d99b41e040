"""Clore.ai's servers and orders. Its prices are per day, for the whole server, before fees."""

import re
from collections.abc import Iterator
from decimal import ROUND_DOWN, Decimal
from typing import Any

from pydantic import BaseModel, Field

from gpusched.placement.offer import ZERO, Kind, Offer
from gpusched.providers.base import Machine, State
from gpusched.providers.checked import Amount, Figure, Hostname
from gpusched.remote.access import Access, SshTarget

USD = "USD-Blockchain"
KINDS: dict[Kind, str] = {"on-demand": "on_demand", "spot": "spot"}
FEE_WAIVED_UNDER_S = 600
ByCurrency = dict[str, Amount | None]


def per_hour(day_price: Decimal, fee_percent: Decimal) -> Decimal:
    return day_price * (100 + fee_percent) / 2400


def per_day(usd_per_hour: Decimal, fee_percent: Decimal) -> Decimal:
    """Rounded down, so that a bid at the limit stays within it."""
    exact = round(usd_per_hour * 2400 / (100 + fee_percent), 15)
    return exact.quantize(Decimal("1e-6"), ROUND_DOWN)


class Dollars(BaseModel):
    usd: Amount = Field(alias=USD)


class Fee(BaseModel):
    base: Dollars
    extra: Dollars | None = None


class FeeByKind(BaseModel):
    on_demand: Fee
    spot: Fee


class DollarsByKind(BaseModel):
    on_demand: Dollars
    spot: Dollars


class Fees(BaseModel):
    renter_fees: FeeByKind
    creation_fees: DollarsByKind

    def percent(self, kind: Kind) -> Decimal:
        fee = self.renter_fees.spot if kind == "spot" else self.renter_fees.on_demand
        return fee.base.usd + (fee.extra.usd if fee.extra else ZERO)

    def creation(self, kind: Kind) -> Decimal:
        return (self.creation_fees.spot if kind == "spot" else self.creation_fees.on_demand).usd


class Prices(BaseModel):
    on_demand: ByCurrency = {}
    spot: ByCurrency = {}


class Net(BaseModel):
    cc: str | None = None
    down: Figure | None = None
    up: Figure | None = None


class Specs(BaseModel):
    gpuram: Figure | None = None
    ram: Figure | None = None
    cpus: str | None = None
    disk: str | None = None
    net: Net = Net()


class Share(BaseModel):
    total_gpus: int
    available_gpus: int


class Server(BaseModel):
    id: int
    rented: bool
    price: Prices
    specs: Specs
    gpu_array: list[str | list[str]]
    allowed_coins: list[str] = [USD]
    partial_gpu_rental: Share | bool | None = None
    mrl: Figure | None = None
    reliability: Figure | None = None
    cuda_version: str | float | None = None

    def offers(self, fees: Fees) -> Iterator[Offer]:
        cards = [c for item in self.gpu_array for c in ([item] if isinstance(item, str) else item)]
        share = self.partial_gpu_rental
        shared = isinstance(share, Share) and share.available_gpus < share.total_gpus
        if self.rented or shared or len(set(cards)) != 1 or USD not in self.allowed_coins:
            return
        if not cards[0].isprintable():
            raise ValueError("not a GPU's name")
        specs, country = self.specs, (self.specs.net.cc or "").upper()
        for kind, name in KINDS.items():
            if day_price := getattr(self.price, name).get(USD):
                yield Offer(
                    provider="clore",
                    id=str(self.id),
                    kind=kind,
                    gpu=cards[0],
                    gpu_count=len(cards),
                    rent_usd_per_hour=per_hour(day_price, fees.percent(kind)),
                    biddable=kind == "spot",
                    creation_fee_usd=fees.creation(kind),
                    creation_fee_after_s=FEE_WAIVED_UNDER_S,
                    claims=(str(self.id),),
                    host_id=str(self.id),
                    vram_gb=specs.gpuram,
                    cpus=_number(r"(\d+)$", specs.cpus),
                    memory_gb=specs.ram,
                    disk_gb=_number(r"(\d+(?:\.\d+)?)GB$", specs.disk),
                    country=country if re.fullmatch("[A-Z]{2}", country) else None,
                    download_mbps=specs.net.down,
                    upload_mbps=specs.net.up,
                    cuda=_number(r"^(\d+\.?\d*)", str(self.cuda_version)),
                    reliability=self.reliability,
                    udp=False,
                    max_duration_s=self.mrl and self.mrl * 3600,
                    pulls_image=True,
                    details={"day_price": str(day_price), "fee_percent": str(fees.percent(kind))},
                )


def _number(pattern: str, text: str | None) -> float | None:
    found = re.search(pattern, (text or "").strip()[-100:])
    return float(found[1]) if found else None


class Marketplace(BaseModel):
    servers: list[Any]


class Bid(BaseModel):
    bid: Amount
    currency: str
    my: bool | None = None


class SpotServer(BaseModel):
    min_pricing: ByCurrency = {}
    online: bool | None = None


class Auction(BaseModel):
    server: SpotServer = SpotServer()
    offers: list[Bid] = []
    currency_rates_in_usd: ByCurrency = {}

    def top_rival(self) -> Decimal | None:
        """In USD a day: 0 with no rival, None if a bid cannot be converted."""
        rates = self.currency_rates_in_usd | {USD: Decimal(1)}
        top = ZERO
        for rival in self.offers:
            if not rival.my:
                if not (rate := rates.get(rival.currency)):
                    return None
                top = max(top, rival.bid * rate)
        return top


class SpotMarket(BaseModel):
    market: Auction | None = None


class Order(BaseModel):
    id: int
    si: int | None = None
    ct: float | None = None
    price: Amount | None = None
    currency: str | None = None
    spend: Amount | None = None
    creation_fee: Amount | None = None
    image: str | None = None
    spot: bool | None = None
    online: bool | None = None
    paused: bool | None = None
    expired: bool | None = None
    pub_cluster: list[Hostname] | None = None
    tcp_ports: list[str] | None = None

    def rent(self, fees: Fees) -> Decimal | None:
        if self.price is None or self.currency != USD:
            return None
        return per_hour(self.price, fees.percent("spot" if self.spot else "on-demand"))

    def charged(self, fees: Fees) -> Decimal | None:
        """`spend` leaves out the creation fee. It is also the only sign of how long we rented."""
        if self.spend is None or not (rent := self.rent(fees)):
            return None
        waived = self.spend / rent * 3600 < FEE_WAIVED_UNDER_S
        return self.spend + (ZERO if waived else self.creation_fee or ZERO)

    def machine(self, fees: Fees) -> Machine:
        host = next(filter(None, self.pub_cluster or []), None)
        pairs = (re.fullmatch(r"(\d{1,5}):(\d{1,5})", pair) for pair in self.tcp_ports or [])
        ports = {f"{pair[1]}/tcp": int(pair[2]) for pair in pairs if pair and host}
        ssh = (
            SshTarget(host=host, port=ports["22/tcp"], user="root")
            if host and "22/tcp" in ports
            else None
        )
        state: State = "running" if ssh else "booting"
        detail = "the server is offline" if self.online is False else ""
        if self.expired or self.paused:
            state, detail = ("gone", "expired") if self.expired else ("stopped", "outbid")
        return Machine(
            id=str(self.id),
            state=state,
            billing="none" if self.expired or self.paused else "full",
            access=Access(ssh=ssh, in_image=True) if state == "running" else None,
            usd_per_hour=self.rent(fees),
            ports={name: f"{host}:{port}" for name, port in ports.items()},
            detail=detail,
            created_at=self.ct,
            billed_usd=self.charged(fees),
            offer_id=None if self.si is None else str(self.si),
            image=self.image,
        )


class Orders(BaseModel):
    orders: list[Order]


class Wallet(BaseModel):
    name: str
    balance: Decimal | None = None


class Wallets(BaseModel):
    wallets: list[Wallet]


class Outcome(BaseModel):
    code: int
    error: str | None = None
    max_step: Amount | None = None
