"""A real Kubernetes control plane: etcd, the API server and the controllers, with kubectl and Helm."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.fleet import free_port
from tests.support.paths import ROOT
from tests.support.waiting import until

CHART = ROOT / "deploy/helm/warpwatch"
GPU_NODE = {"nvidia.com/gpu.present": "true", "nvidia.com/gpu.deploy.client": "true"}


def programs():
    """The folder of Kubernetes' programs. `.ci/run` installs them in .kubernetes."""
    found = shutil.which("kube-apiserver", path=f"{ROOT / '.kubernetes/bin'}:{os.environ['PATH']}")
    if not found:
        pytest.skip("kube-apiserver, kube-controller-manager, kubectl, etcd and helm are not installed")
    return Path(found).resolve().parent


class ControlPlane(ExitStack):
    """Use it in a `with`. `inside` goes before each command, to run it in a sandbox."""

    def __init__(self, folder, host="127.0.0.1", port=None, inside=()):
        super().__init__()
        self.folder, self.host, self.port, self.inside = folder, host, port or free_port(), inside
        self.programs, self.kubeconfig, self.ca = programs(), folder / "kubeconfig", folder / "apiserver.crt"

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def start(self, program, **flags):
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with (self.folder / f"{program}.log").open("ab") as log:
            command = [*self.inside, shutil.which(program, path=self.programs) or program, *words]
            process = self.enter_context(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )
        self.callback(process.kill)

    def run(self, program, *args, input=None, check=True):
        cache = "--cache-dir" if program == "kubectl" else "--repository-cache"
        options = [f"--kubeconfig={self.kubeconfig}", f"{cache}={self.folder / 'cache'}"]
        command = [*self.inside, self.programs / program, *options, *map(str, args)]
        done = subprocess.run(command, input=input or "", capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done

    def kubectl(self, *args, **options):
        return self.run("kubectl", *args, **options).stdout

    def get(self, *args):
        """An object, or a list of them."""
        found = json.loads(self.kubectl("get", "--output=json", *args))
        return found.get("items", found)

    def create(self, *objects):
        """The first of them, as it was stored."""
        items = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return json.JSONDecoder().raw_decode(self.kubectl("create", "-f", "-", "-o", "json", input=items))[0]

    def install(self, release, values=None, check=True):
        """In a namespace of the release's name."""
        options = ("--install", "--create-namespace", "--namespace", release, "--values", "-")
        return self.run(
            "helm", "upgrade", release, CHART, *options, input=json.dumps(values or {}), check=check
        )

    def account_folder(self, namespace, account):
        """What a pod of that service account has mounted."""
        folder = self.folder / f"account-{namespace}-{account}"
        folder.mkdir(exist_ok=True)
        (folder / "token").write_text(self.kubectl("create", "token", account, "-n", namespace))
        (folder / "namespace").write_text(namespace)
        shutil.copy(self.ca, folder / "ca.crt")
        return folder

    def _start(self):
        folder, token, key = self.folder, secrets.token_hex(), self.folder / "accounts.key"
        private = rsa.generate_private_key(65537, 2048)
        form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        key.write_bytes(private.private_bytes(*form))
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": f"https://{self.host}:{self.port}", "certificate-authority": str(self.ca)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peers,
            unsafe_no_fsync="true",
        )
        self.start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address=self.host,
            advertise_address=self.host,
            secure_port=self.port,
            cert_dir=folder,
            endpoint_reconciler_type="none",
            service_cluster_ip_range="10.96.0.0/24",
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            allow_privileged="true",
            kubelet_preferred_address_types="InternalIP",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=key,
            service_account_signing_key_file=key,
        )
        until(lambda: self.kubectl("get", "--raw=/readyz", check=False) == "ok", "the API server")
        self.start(
            "kube-controller-manager",
            kubeconfig=self.kubeconfig,
            secure_port=0,
            leader_elect="false",
            root_ca_file=self.ca,
            controllers="*,-node-lifecycle-controller",  # It would taint a node that has no kubelet.
        )
        until(lambda: self.get("serviceaccounts"), "the controllers")


def resource(api_version, kind, name, spec=None, **metadata):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **metadata}} | (
        {} if spec is None else {"spec": spec}
    )


def custom_resource(group, kind):
    """A definition that accepts any fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": f"{kind.lower()}s"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    return resource("apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{kind.lower()}s.{group}", spec)
