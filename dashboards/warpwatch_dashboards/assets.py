"""The files of the web UI."""

import base64
import functools
import hashlib
import importlib.util
import posixpath
import re
from pathlib import Path

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
INDEX = "index.html"

_PRELOADS = "<!-- modulepreload -->"
_STATIC_IMPORT = re.compile(r'^(?:import|export)\s+(?:[\w\s{},*$]+from\s+)?"(\.[^"]+)"', re.MULTILINE)


@functools.cache
def assets() -> dict[str, Path]:
    """Each file by its name below /static/. Nothing else is ever served."""
    static = Path(__file__).parent / "static"
    files = {
        path.relative_to(static).as_posix(): path for path in static.rglob("*") if path.suffix in MEDIA_TYPES
    }
    if (plotly := importlib.util.find_spec("plotly")) and plotly.origin:  # found, not imported: that is slow
        files["plotly.min.js"] = Path(plotly.origin).parent / "package_data" / "plotly.min.js"
    return files


def content(name: str) -> bytes:
    """The page names all of its first modules. A browser would find them one level of imports at a time.

    Their low priority lets the first API calls overtake them.
    """
    data = assets()[name].read_bytes()
    if name != INDEX:
        return data
    paths = (f"/static/{module}" for module in _imported_by("app.js"))
    links = (
        f'<link rel="modulepreload" fetchpriority="low" href="{path}">'
        for path in paths
        if path.encode() not in data
    )
    return data.replace(_PRELOADS.encode(), "\n".join(links).encode())


def _imported_by(entry: str) -> list[str]:
    """The modules that must have loaded before `entry` can run."""
    modules = [entry]
    for module in modules:
        for target in _STATIC_IMPORT.findall(assets()[module].read_text("utf-8")):
            if (name := posixpath.normpath(f"{module}/../{target}")) not in modules:
                modules.append(name)
    return modules[1:]


def content_security_policy() -> str:
    """Nothing inline runs. Plotly adds two style elements, an empty one and its maps': digests admit them."""
    script = assets()["plotly.min.js"].read_bytes() if "plotly.min.js" in assets() else b""
    styles = (b"", *re.findall(rb"\.textContent=`(\.maplibregl[^`]*)`", script))
    digests = " ".join(
        f"'sha256-{base64.b64encode(hashlib.sha256(each).digest()).decode()}'" for each in styles
    )
    return (
        f"default-src 'none'; script-src 'self'; style-src 'self' {digests}; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
