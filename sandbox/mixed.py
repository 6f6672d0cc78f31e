"""Two back ends as one: Docker for the launches that name an image, and bubblewrap for the host's toolchain."""

from .protocol import Launch, Outcome, Sandbox, Stop


class Mixed:
    def __init__(self, host: Sandbox, images: Sandbox) -> None:
        self.name = f"{host.name}+{images.name}"
        self.features = (host.features & images.features) | {"image"}
        self.fingerprint = host.fingerprint
        self._host, self._images = host, images

    def image_id(self, name: str, pulling: Stop | None = None) -> str:
        return self._images.image_id(name, pulling)

    def run(self, launch: Launch, stop: Stop | None = None) -> Outcome:
        return (self._images if launch.image else self._host).run(launch, stop)

    def close(self) -> None:
        try:
            self._images.close()
        finally:
            self._host.close()
