"""A real OpenID Connect provider on loopback, with a CA of its own, and a TLS proxy for the collector."""

import asyncio
import json
import shutil
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from datetime import timedelta

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.fleet import free_port
from tests.support.paths import ROOT
from warpwatch_collector.api.single_sign_on import CALLBACK_PATH, START_PATH
from warpwatch_collector.settings import OidcSettings
from warpwatch_collector.times import now

SECRET = "a secret: with +/%& in it"
needs_provider = pytest.mark.skipif(
    not (shutil.which("node") and (ROOT / "node_modules" / "oidc-provider").exists()),
    reason="no oidc-provider: `make test` installs it where there is npm",
)


class OidcProvider:
    """Use it in a `with`. Its name is localhost, so to a browser it is another site than 127.0.0.1."""

    def __init__(self, folder, collector_urls, accounts):
        self.issuer = f"https://localhost:{free_port()}"
        key, certificate = _self_signed()
        self.pem, secret_file = folder / "provider.pem", folder / "secret"
        self.pem.write_text(certificate + key)
        secret_file.write_text(f"{SECRET}\n")
        self.settings = OidcSettings(
            issuer=self.issuer,
            client_id="warpwatch",
            client_secret_file=secret_file,
            ca_file=self.pem,
            admins=("gpu-admins",),
            operators=("gpu-operators",),
            viewers=("staff",),
        )
        uris = [url + CALLBACK_PATH for url in collector_urls]
        self._setup = {
            "issuer": self.issuer,
            "tls": {"key": key, "cert": certificate},
            "client": {"client_id": "warpwatch", "client_secret": SECRET, "redirect_uris": uris},
            "accounts": accounts,
        }

    def __enter__(self):
        """Each start makes a new signing key."""
        command = ["node", ROOT / "tests/support/oidc_provider.mjs", json.dumps(self._setup)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert "ready\n" in self._process.stdout
        return self

    def __exit__(self, *error):
        self._process.communicate()

    def browser(self):
        """Enough of a browser for the redirects and the cookies."""
        tls = ssl.create_default_context(cafile=self.pem)
        tls.check_hostname = False  # The proxy shows the same certificate under another name.
        return httpx.Client(verify=tls, headers={"X-Warpwatch-Page": "1"}, timeout=120)

    def answer(self, browser, collector_url, account, **params):
        """Start a sign-in, and return the address to which the provider then sends the browser."""
        start = httpx.URL(collector_url + START_PATH, params=params | {"account": "other"})
        form = browser.get(start, follow_redirects=True)
        assert str(form.url).startswith(self.issuer), form.text
        step = browser.post(form.url, data={"account": account})
        while str(step.next_request.url).startswith(self.issuer):
            step = browser.send(step.next_request)
        return step.next_request.url


@contextmanager
def tls_proxy(port, pem, collector_url):
    collector, tls = httpx.URL(collector_url), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)

    async def copy(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def relay(reader, writer):
        with closing(writer), suppress(OSError):
            answers, requests = await asyncio.open_connection(collector.host, collector.port)
            await asyncio.gather(copy(reader, requests), copy(answers, writer))

    async def serve():
        with closing(await asyncio.start_server(relay, "127.0.0.1", port, ssl=tls)):
            listening.set()
            await asyncio.to_thread(finished.wait)

    listening, finished = threading.Event(), threading.Event()
    (thread := threading.Thread(target=asyncio.run, args=[serve()], daemon=True)).start()
    try:
        assert listening.wait(120)
        yield
    finally:
        finished.set()
        thread.join()


def _self_signed():
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    day = timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now() - day, now() + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private.decode(), certificate.public_bytes(pem).decode()
