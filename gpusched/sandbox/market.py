"""One market's stock, accounts, rentals and billing, whatever its wire format."""

import functools
import itertools
import sched
import secrets
import threading
import time
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Concatenate, ParamSpec, TypeVar

from gpusched.placement.offer import ZERO, Kind
from gpusched.sandbox.faults import Fault, FaultKind, Quota
from gpusched.sandbox.machines import Machines
from gpusched.sandbox.records import Account, Host, Ledger, Rental, Rules, State

Money = Decimal | str | float
P = ParamSpec("P")
R = TypeVar("R")
_numbers = itertools.count(1001)


class SoldOut(Exception):
    pass


class EmptyBalance(Exception):
    pass


def usd(amount: Money) -> Decimal:
    return Decimal(str(amount))


def _locked(
    method: Callable[Concatenate["Market", P], R],
) -> Callable[Concatenate["Market", P], R]:
    @functools.wraps(method)
    def locked(self: "Market", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self.lock:
            return method(self, *args, **kwargs)

    return locked


class Market:
    """Safe to call from any thread. A change has reached the machine when its call returns."""

    def __init__(self, name: str, rules: Rules, ledger: Ledger, machines: Machines) -> None:
        self.name = name
        self.rules = rules
        self.ledger = ledger
        self.machines = machines
        self.lock = threading.RLock()
        self.hosts: dict[str, Host] = {}
        self.rentals: dict[str, Rental] = {}  # ended ones too
        self.rentals_by_key: dict[str, Rental] = {}
        self.accounts: dict[str, Account] = {}
        self.account = self.open_account()  # the one whose key `Sandbox.env` gives
        self.faults: list[Fault] = []
        self.adapt: Callable[[Host], None] = lambda host: None
        self._events = sched.scheduler(time.time)

        self.rate_scale = 0.0  # times the real gaps between calls; 0 is no limit
        self.quota: Quota | None = None  # for all calls together
        self.listing_delay_s = 0.0  # a new rental is missing from listings for so long
        self.billing_delay_s = 0.0  # an ended rental's bill is missing for so long
        self.malformed_offers = 0  # in every search
        self.oversell = False  # a taken offer stays listed and is sold again
        self.ignore_timers = False
        self.ignored_endings: set[str] = set()  # "deleted" or "self": accepted, with no effect
        self.overrides: dict[str, Any] = {}  # fields of a new Rental, in place of those ordered
        self.least_billed_s = 0.0  # a shorter rental is billed rent for this long
        self.quirks: set[str] = set()  # unconfirmed behaviours, named by each wire format

    # Setting the scene

    @_locked
    def open_account(self, balance: Money = 10_000) -> Account:
        account = Account(f"sandbox-{self.name}-{secrets.token_hex(12)}", usd(balance))
        self.accounts[account.key] = account
        return account

    @_locked
    def add(self, /, price: Money | None = None, spot: Money | None = None, **fields: Any) -> Host:
        """Put a host on sale. `fields` are those of Host."""
        prices = {
            "disk_price": self.rules.disk_price,
            "download_price": self.rules.traffic_price,
            "upload_price": self.rules.traffic_price,
            "rival_bid": 0,
            "markup": 1,
        }
        fields |= {name: usd(fields.get(name, default)) for name, default in prices.items()}
        host = Host(id=str(next(_numbers)), price=None, spot_price=None, **fields)
        self.set_price(host, price, spot)
        self.adapt(host)
        self.hosts[host.id] = host
        return host

    @_locked
    def remove(self, host: Host) -> None:
        """Take a host off the market. Its rentals go on."""
        self.hosts.pop(host.id, None)

    @_locked
    def set_price(
        self,
        host: Host,
        price: Money | None = None,
        spot: Money | None = None,
        rival: Money | None = None,
    ) -> None:
        """Change the prices that are given. Bids that now lose stop; those that win resume."""
        host.price = host.price if price is None else usd(price)
        host.spot_price = host.spot_price if spot is None else usd(spot)
        host.rival_bid = host.rival_bid if rival is None else usd(rival)
        for rental in list(host.live):
            self._judge_bid(rental)

    @_locked
    def set_balance(self, balance: Money, account: Account | None = None) -> None:
        account = account or self.account
        account.deposited += usd(balance) - account.balance
        self.tick()

    @_locked
    def fail(
        self,
        operation: str,
        kind: FaultKind,
        *,
        times: int | None = 1,
        after: bool | None = None,
        seconds: float = 1,
    ) -> Fault:
        """Spoil the next calls. Only a "lost" one takes effect first, unless `after` says."""
        fault = Fault(operation, kind, times, kind == "lost" if after is None else after, seconds)
        self.faults.append(fault)
        return fault

    # What wire formats call

    def available(self, host: Host, kind: Kind) -> bool:
        listed = host.id in self.hosts and host.price_of(kind) is not None
        return listed and (self.oversell or len(host.live) < host.stock)

    @_locked
    def rent(
        self,
        /,
        account: Account,
        host: Host,
        kind: Kind = "on-demand",
        *,
        bid: Decimal | None = None,
        disk_gb: float = 20,
        id: str | None = None,
        **fields: Any,
    ) -> Rental:
        """Sell a machine, or raise SoldOut or EmptyBalance. `fields` are those of Rental.

        It boots no sooner than the lock is released, so a handler may still fill in its fields.
        """
        price = host.price_of(kind)
        if price is None or not self.available(host, kind):
            raise SoldOut
        if account.balance <= 0:
            raise EmptyBalance
        number = next(_numbers)
        rental = Rental(
            id=id or str(number),
            number=number,
            market=self.name,
            rules=self.rules,
            account=account,
            host=host,
            kind=kind,
            rent=(price if bid is None else bid) * host.markup,
            disk_gb=disk_gb,
            **fields | self.overrides,
        )
        self.rentals[rental.id] = self.rentals_by_key[rental.key] = account.live[number] = rental
        host.live.append(rental)
        self.ledger.all_rentals.append(rental)
        self._begin_boot(rental, rental.created_at)
        self._judge_bid(rental)
        return rental

    def find(self, account: Account, rental_id: object) -> Rental | None:
        """The account's rental of that id, live or ended."""
        rental = self.rentals.get(str(rental_id))
        return rental if rental and rental.account is account else None

    @_locked
    def listed(self, account: Account, after: int = 0, limit: int | None = None) -> list[Rental]:
        """One page of live rentals, oldest first, beyond the `number` given. Has listing faults."""
        newest = time.time() - self.listing_delay_s
        page: list[Rental] = []
        for number, rental in account.live.items():
            if len(page) == limit:
                break
            if number <= after or rental.created_at > newest:
                continue
            if rental.listings_to_miss:
                rental.listings_to_miss -= 1
            else:
                page.append(rental)
        return page

    @_locked
    def billable(self, account: Account) -> list[Rental]:
        """The rentals whose charges the market shows by now."""
        latest = time.time() - self.billing_delay_s
        return [
            rental
            for rental in self.ledger.rentals(self.name)
            if rental.account is account and (rental.ended_at or rental.created_at) <= latest
        ]

    @_locked
    def set_bid(self, rental: Rental, bid: Decimal) -> None:
        rental.rent = bid * rental.host.markup
        self._set_meters(rental, time.time())
        self._judge_bid(rental)

    @_locked
    def set_timer(self, rental: Rental, ends_at: float | None) -> None:
        """Have the market end the rental at that time, in place of any earlier timer."""

        def ring() -> None:
            if rental.ends_at == ends_at and not self.ignore_timers:
                self.end(rental, "timer")

        rental.ends_at = ends_at
        if ends_at is not None:
            self._events.enterabs(ends_at, 0, ring)

    @_locked
    def end(self, rental: Rental, reason: str = "deleted") -> None:
        self.change(rental, "ended", reason)

    @_locked
    def change(self, rental: Rental, state: State, reason: str = "") -> None:
        """Move a rental to any state, with its machine and its meters. An ended one stays so."""
        if rental.state in ("ended", state) or reason in self.ignored_endings:
            return
        if state == "running":
            self.machines.start(rental)
            now = time.time()
            rental.restarted_at, rental.wants_to_start = now if rental.running_at else None, False
            rental.running_at = rental.running_at or now
        elif state == "ended":
            self.machines.destroy(rental)
            rental.ended_at = now = time.time()
            rental.host.live.remove(rental)
            del rental.account.live[rental.number]
            bill = rental.bill()
            rental.account.deposited -= bill.total - bill.rent - bill.disk
        else:
            self.machines.halt(rental)
            rental.stopped_at = now = time.time()
        rental.reason, rental.state = reason, state
        self._set_meters(rental, now)
        if state == "ended" and (short_s := rental.created_at + self.least_billed_s - now) > 0:
            rental.rent_meter.set_rate(rental.rent_with_fee, now)
            rental.rent_meter.set_rate(ZERO, now + short_s)
            rental.account.deposited -= rental.rent_with_fee * usd(short_s) / 3600

    @_locked
    def start(self, rental: Rental) -> None:
        """Start a stopped rental, or raise SoldOut or EmptyBalance."""
        if rental.account.balance <= 0:
            raise EmptyBalance
        is_outbid = (
            self.rules.bids and rental.kind == "spot" and rental.rent < rental.host.lowest_bid
        )
        if rental.state == "stopped" and (rental.gpu_is_taken or is_outbid):
            raise SoldOut
        self.resume(rental)

    # Mishaps

    @_locked
    def free_gpu(self, rental: Rental) -> None:
        rental.gpu_is_taken = False
        if rental.wants_to_start:
            self.resume(rental)

    @_locked
    def preempt(self, rental: Rental) -> None:
        """Take the machine away without warning. `set_price(rival=...)` does it by a bid."""
        rental.gpu_is_taken = True
        self.change(rental, self.rules.on_preemption, "preempted")

    @_locked
    def resume(self, rental: Rental) -> None:
        if rental.state in ("stopped", "offline"):
            self._begin_boot(rental, time.time())

    def vanish(self, rental: Rental) -> None:
        self.end(rental, "vanished")

    @_locked
    def cut_off(self, rental: Rental) -> None:
        """SSH fails until `reconnect`, while the machine runs and bills."""
        rental.reachable = False
        self.machines.hang_up(rental)

    def reconnect(self, rental: Rental) -> None:
        rental.reachable = True

    @_locked
    def restart(self, rental: Rental) -> None:
        """Restart the container: processes die, files stay, `onstart` runs again."""
        if rental.state == "running":
            self.machines.halt(rental)
            self.machines.start(rental)

    @_locked
    def change_host_key(self, rental: Rental) -> None:
        self.machines.change_host_key(rental)

    # Time

    @_locked
    def tick(self) -> None:
        self._events.run(blocking=False)
        for account in self.accounts.values():
            if account.live and account.balance <= 0:
                for rental in list(account.live.values()):
                    self.change(rental, self.rules.on_empty_balance, "empty balance")

    def _begin_boot(self, rental: Rental, now: float) -> None:
        def finish() -> None:
            if rental.state == "booting" and not rental.host.never_boots:
                self.change(rental, "running")

        rental.state, rental.reason = "booting", ""
        self._set_meters(rental, now)
        self._events.enter(rental.host.boot_s, 0, finish)

    def _judge_bid(self, rental: Rental) -> None:
        if not self.rules.bids or rental.kind != "spot":
            return
        if rental.rent < rental.host.lowest_bid:
            self.change(rental, self.rules.on_preemption, "outbid")
        elif rental.reason == "outbid":
            self.resume(rental)

    def _set_meters(self, rental: Rental, now: float) -> None:
        rent, disk = rental.rent_with_fee, rental.disk_usd_per_hour
        if rental.state in ("ended", "offline"):
            rent = disk = ZERO
        elif rental.state == "stopped":
            rent, disk = ZERO, disk * self.rules.stopped_disk_factor
        elif rental.state == "booting" and not self.rules.rent_while_booting:
            rent = ZERO
        before = rental.rent_meter.usd_per_hour + rental.disk_meter.usd_per_hour
        spending = rental.account.spending
        spending.set_rate(spending.usd_per_hour + rent + disk - before, now)
        rental.rent_meter.set_rate(rent, now)
        rental.disk_meter.set_rate(disk, now)
        rental.peak_usd_per_hour = max(rental.peak_usd_per_hour, rental.usd_per_hour)
