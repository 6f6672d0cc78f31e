"""A folder that npm, pip and git can fetch one tiny package from, once it is served."""

import io
import json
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
