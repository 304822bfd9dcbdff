"""Hosts, SQL, tokens, incidents, alerts, waste and the collector itself."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from warpwatch.client.transport import Transport, segment
from warpwatch_proto.api.fleet import Host, Info, InstallCommand, Metric, Rows, Token
from warpwatch_proto.api.incidents import Incident, Receiver, Trial, WasteReport


class FleetCalls(Transport):
    def info(self) -> Info:
        return self._ask(Info, "GET", "/info")

    def catalog(self) -> list[Metric]:
        return self._ask(list[Metric], "GET", "/catalog")

    def hosts(self, retired: bool = False) -> list[Host]:
        """With `retired`, also those that have been gone for days."""
        return self._ask(list[Host], "GET", "/hosts", {"retired": "true"} if retired else None)

    def host(self, name: str) -> Host:
        return self._ask(Host, "GET", f"/hosts/{segment(name)}")

    def revoke_host(self, name: str) -> Host:
        """Void the host's certificate, and free its name for a token made from now on. Its history stays."""
        return self._ask(Host, "POST", f"/hosts/{segment(name)}/revoke")

    def query(self, sql: str) -> list[dict[str, Any]]:
        """Read-only SQL, for admins. Times come as ISO 8601 text."""
        result = self.query_rows(sql)
        return [dict(zip(result.columns, row, strict=True)) for row in result.rows]

    def query_rows(self, sql: str) -> Rows:
        return self._ask(Rows, "POST", "/query", body={"sql": sql})

    def tokens(self) -> list[Token]:
        return self._ask(list[Token], "GET", "/tokens")

    def create_token(self, role: str, name: str, ttl_s: float | None = None) -> Token:
        return self._ask(Token, "POST", "/tokens", body={"role": role, "name": name, "ttl_s": ttl_s})

    def revoke_token(self, id: str) -> Token:
        return self._ask(Token, "POST", f"/tokens/{segment(id)}/revoke")

    def install_command(self, name: str | None = None) -> InstallCommand:
        """One line that installs, enrols or upgrades an agent on any number of hosts. For admins.

        `name` names the line's join token.
        """
        return self._ask(InstallCommand, "POST", "/install-command", body={"name": name})

    def incidents(
        self,
        *,
        state: str | None = None,
        kind: str | None = None,
        host: str | None = None,
        workload: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = 100,
        severity: str | None = None,
        model: str | None = None,
        labels: Mapping[str, str] | None = None,
        order: str | None = None,
    ) -> list[Incident]:
        """Those that overlap the time: the open ones first, by `order`, which is "newest" or "severity"."""
        wanted = {"state": state, "kind": kind, "host": host, "workload": workload, "severity": severity}
        among = {"model": model, "label": [f"{name}={value}" for name, value in (labels or {}).items()]}
        paging = {"since": since, "until": until, "limit": limit, "order": order}
        return self._ask(list[Incident], "GET", "/incidents", {**wanted, **among, **paging})

    def incident(self, id: str) -> Incident:
        return self._ask(Incident, "GET", f"/incidents/{segment(id)}")

    def acknowledge(self, id: str, note: str | None = None) -> Incident:
        """Say that someone is on it. Receivers then hear only of its cause and its end."""
        return self._ask(Incident, "POST", f"/incidents/{segment(id)}/acknowledge", body={"note": note})

    def silence(self, id: str, seconds: float, note: str | None = None) -> Incident:
        """Hold back its alerts and captures for a time, also should it resolve and come back."""
        body = {"seconds": seconds, "note": note}
        return self._ask(Incident, "POST", f"/incidents/{segment(id)}/silence", body=body)

    def unsilence(self, id: str) -> Incident:
        return self._ask(Incident, "DELETE", f"/incidents/{segment(id)}/silence")

    def receivers(self) -> list[Receiver]:
        return self._ask(list[Receiver], "GET", "/receivers")

    def send_test_alert(self, receiver: str | None = None) -> dict[str, str | None]:
        """To that receiver, or to all. For each, it returns what went wrong, or None."""
        trials = self._ask(list[Trial], "POST", "/receivers/test", {"name": receiver})
        return {trial.receiver: trial.error for trial in trials}

    def waste(
        self,
        by: str = "workload",
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = 100,
    ) -> WasteReport:
        """Wasted GPU-hours, by default of the last week.

        `by` is "workload", "user", "host", "namespace", "job" or "label:NAME".
        """
        wanted = {"by": by, "since": since, "until": until, "limit": limit}
        return self._ask(WasteReport, "GET", "/waste", wanted)
