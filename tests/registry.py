"""A folder that npm, pip and git can fetch packages from, once it is served."""

import base64
import io
import json
import subprocess
import tarfile
import zipfile

from projects import Folder


def publish(folder, url):
    registry = Folder(folder)
    package = {"name": "tiny", "version": "1.0.0"}
    version = {**package, "dist": {"tarball": f"{url}/tiny.tgz"}}
    listing = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    wheel = "tiny-1.0-py3-none-any.whl"
    registry.write({"npm/tiny": json.dumps(listing), "simple/tiny/index.html": f'<a href="/{wheel}">{wheel}</a>'})
    with tarfile.open(registry / "tiny.tgz", "w:gz") as archive:
        for name, text in {"package.json": json.dumps(package), "index.js": "module.exports = 42"}.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    with zipfile.ZipFile(registry / wheel, "w") as archive:
        archive.writestr("tiny.py", "answer = 42")
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    Folder(registry / "repository").commit({"answer": "42"}).git("update-server-info")


def mirror(folder, url, *names):
    """Downloads real npm packages with all that they need. Once `folder` is served, `{url}/npm` is their registry."""
    registry, listings = Folder(folder), {}
    fetched = Folder(registry / "fetched").write({"package.json": "{}"})
    quietly = ["--cache", fetched / "cache", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel", "error"]
    subprocess.run(["npm", "install", *quietly, *names], cwd=fetched, check=True, stdout=subprocess.DEVNULL)
    for path, entry in json.loads(fetched.read("package-lock.json"))["packages"].items():
        if path and (fetched / path).exists():  # Those for other platforms are only listed.
            digest = base64.b64decode(entry["integrity"].removeprefix("sha512-")).hex()
            archive = f"fetched/cache/_cacache/content-v2/sha512/{digest[:2]}/{digest[2:4]}/{digest[4:]}"
            package = json.loads(fetched.read(f"{path}/package.json"))
            package["dist"] = {"tarball": f"{url}/{archive}", "integrity": entry["integrity"]}
            listing = {"name": package["name"], "dist-tags": {"latest": package["version"]}, "versions": {}}
            listings.setdefault(package["name"], listing)["versions"][package["version"]] = package
    registry.write({f"npm/{name}": json.dumps(listing) for name, listing in listings.items()})
