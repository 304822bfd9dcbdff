"""Builds the two images with buildah, on a Debian of debootstrap's, so that nothing is pulled."""

import shutil
import subprocess

from tests.support.paths import ROOT
from warpwatch_proto import VERSION

BASE, PAUSE = "localhost/debian:python", "localhost/pause:1"
_CA_BUNDLE = "etc/ssl/certs/ca-certificates.crt"


def build_images(folder):
    """The paths of the images' archives. What is in `folder` from an earlier run is used again."""

    def buildah(*args):
        command = ["buildah", "--root", folder / "storage", "--runroot", folder / "run", *args]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    if BASE not in buildah("images", "--format", "{{.Name}}:{{.Tag}}").split():
        root = folder / "debian"
        if not root.exists():
            packages = "--include=python3,python3-venv,ca-certificates"
            subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", root], check=True)
        shutil.copy(f"/{_CA_BUNDLE}", root / _CA_BUNDLE)  # in case the package index has a private CA
        draft = buildah("from", "scratch")
        buildah("copy", draft, root, "/")
        buildah("config", "--env", "PATH=/usr/sbin:/usr/bin", "--env", f"PIP_CERT=/{_CA_BUNDLE}", draft)
        buildah("commit", "--rm", draft, BASE)
        draft = buildah("from", BASE)
        buildah("config", "--entrypoint", '["sleep", "infinity"]', draft)
        buildah("commit", "--rm", draft, PAUSE)
    images = [BASE, PAUSE]
    for target in ("agent", "collector"):
        images.append(f"localhost/warpwatch-{target}:{VERSION}")
        options = ["--isolation=chroot", "--layers", "--format=docker", f"--build-arg=BASE={BASE}"]
        buildah(
            "build", *options, "-f", ROOT / "deploy/Dockerfile", "--target", target, "-t", images[-1], ROOT
        )
    archives = [folder / f"image-{number}.tar" for number in range(len(images))]
    for image, archive in zip(images, archives, strict=True):
        archive.unlink(missing_ok=True)
        buildah("push", "--quiet", image, f"docker-archive:{archive}:{image}")
    return archives
