"""HTTP with the operator's own certificate."""

import shutil
import ssl
import subprocess

import httpx
import pytest

from tests.support.command import warpwatch
from tests.support.fleet import CollectorProcess

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="no openssl")


class SecureCollector(CollectorProcess):
    def __init__(self, folder):
        self.certificate, key, config = folder / "cert.pem", folder / "key.pem", folder / "collector.toml"
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=ours -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", self.certificate], check=True)
        config.write_text(f"[collector]\ntls_certificate = '{self.certificate}'\ntls_key = '{key}'")
        super().__init__(folder, "--config", config)
        self.url = f"https://{self.http}"

    def _ready(self):
        assert self.process.poll() is None, self.output
        trust = ssl.create_default_context(cafile=self.certificate)
        try:
            return httpx.get(f"{self.url}/healthz", verify=trust, trust_env=False).is_success
        except httpx.TransportError:
            return False


def test_a_client_that_trusts_it_is_served_and_others_are_told_the_remedy(tmp_path):
    with SecureCollector(tmp_path) as collector:
        hosts = ("hosts", "--json", "--token", collector.token("viewer"), "--url")
        trusting = warpwatch(*hosts, collector.url, env={"SSL_CERT_FILE": str(collector.certificate)})
        wary, plain = (warpwatch(*hosts, url) for url in (collector.url, f"http://{collector.http}"))
    assert (trusting.returncode, trusting.stdout.strip()) == (0, "[]")
    assert wary.returncode == 1 and "SSL_CERT_FILE" in wary.stderr
    assert plain.returncode == 1 and "https://" in plain.stderr
