"""Chooses the leader, without compare-and-set and without assuming that clocks agree.

To lead, a collector writes its claim and then reads all claims. If two do so at once, at least one sees the
other's claim, and a collector that sees another claim withdraws its own. A claim lapses once another
collector has seen it unchanged for `length_s`. The holder stops writing after two thirds of that time.
"""

import secrets
import time
from collections.abc import Callable, Mapping

import pyarrow as pa
from pydantic import BaseModel

from warpwatch_collector.store.database import Database
from warpwatch_collector.store.records import Records
from warpwatch_collector.store.text_rows import TextRows
from warpwatch_proto.api.fleet import Rows
from warpwatch_runtime.errors import UnavailableError

KIND = "lease"
_HELD_SHARE = 2 / 3


class Claim(BaseModel, frozen=True):
    address: str  # The collector's gRPC address.
    length_s: float
    run: str
    beat: int = 0  # It makes each write differ from the last.
    won: bool = False
    schema_digest: str = ""  # Collectors with the same one can share the work.


def _uptime_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # Unlike `monotonic`, this clock runs during a suspend.


class Lease:
    """Every method except `held` blocks. Call them from one thread at a time."""

    def __init__(
        self,
        database: Database,
        name: str,
        address: str,
        length_s: float,
        clock: Callable[[], float] = _uptime_s,
    ) -> None:
        """Only one live process can have this `name`, so a restart need not wait out its old claim."""
        self._claims, self._name, self._clock = Records(database, KIND, Claim), name, clock
        self._own = Claim(address=address, length_s=length_s, run=secrets.token_hex(8))
        earlier = self._claims.get(name)
        self._own_runs = {self._own.run, earlier.run if earlier else ""}
        self._first_seen_s: dict[Claim, float] = {}
        self._until_s = 0.0

    def held(self) -> bool:
        return self._clock() < self._until_s

    def other_claims(self) -> list[Claim]:
        """The live claims of other collectors, the most recently renewed first."""
        before_s = self._clock()
        self._claims.reload()
        claims = [claim for claim in self._claims.all().values() if claim.run not in self._own_runs]
        seen_s = self._first_seen_s = {
            claim: self._first_seen_s.get(claim, self._clock()) for claim in claims
        }
        live = [claim for claim in claims if before_s - seen_s[claim] < claim.length_s]
        return sorted(live, key=lambda claim: -seen_s[claim])

    def acquire(self) -> bool:
        if self.other_claims():
            return False
        self._own = self._own.model_copy(update={"schema_digest": ""})
        until_s = self._write(won=False)
        if self.other_claims():
            self.release()
            return False
        self._claims.delete(self._claims.all().keys() - {self._name})
        self._until_s = until_s
        return self.renew()

    def renew(self, schema_digest: str = "") -> bool:
        """Returns whether the lease is still held. Once it has run out, only `acquire` brings it back."""
        if schema_digest:
            self._own = self._own.model_copy(update={"schema_digest": schema_digest})
        self._claims.reload()
        if self.held() and self._own_claim_is_stored():
            until_s = self._write(won=True)
            if self.held():
                self._until_s = until_s
                return True
        self._until_s = 0
        return False

    def release(self) -> None:
        self._until_s = 0
        self._claims.reload()
        if self._own_claim_is_stored():
            self._claims.delete([self._name])

    def _own_claim_is_stored(self) -> bool:
        claim = self._claims.get(self._name)
        return claim is not None and claim.run == self._own.run

    def _write(self, won: bool) -> float:
        until_s = self._clock() + self._own.length_s * _HELD_SHARE
        self._own = self._own.model_copy(update={"beat": self._own.beat + 1, "won": won})
        self._claims.put(self._name, self._own)
        return until_s


def leader_lives(database: Database) -> bool:
    """Whether any collector leads. It watches the claims until one is renewed, or all have lapsed."""
    observer = Lease(database, name="", address="", length_s=0)
    first = observer.other_claims()
    while claims := observer.other_claims():
        if set(claims) - set(first):
            return True
        time.sleep(0.5)
    return False


class FencedDatabase:
    """The database for one term as leader. It refuses every write once the term is over."""

    def __init__(self, database: Database, held: Callable[[], bool]) -> None:
        self._database, self._held = database, held
        self.name, self.cluster = database.name, database.cluster
        self._closed = False

    def leading(self) -> bool:
        return not self._closed and self._held()

    def execute(self, sql: str) -> None:
        self._check()
        self._database.execute(sql)

    def select(self, sql: str) -> pa.Table:
        return self._database.select(sql)

    def select_limited(self, sql: str, limits: Mapping[str, int]) -> Rows:
        return self._database.select_limited(sql, limits)

    def select_text(self, sql: str, limits: Mapping[str, int]) -> TextRows:
        return self._database.select_text(sql, limits)

    def insert(self, table: str, rows: pa.Table) -> None:
        self._check()
        self._database.insert(table, rows)
        # A new leader may have read the table before these rows arrived, so they must not be acknowledged.
        self._check()

    def close(self) -> None:
        self._closed = True

    def _check(self) -> None:
        if not self.leading():
            raise UnavailableError("This collector has stopped leading. Try again in a few seconds.")
