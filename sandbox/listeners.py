"""Opens ports in a sandbox's network before its command starts, from the launcher."""

import _socket
import fcntl
import marshal
import os

from . import kernel

_NS_GET_USERNS, _IP_FREEBIND = 0xB701, 15


def open_ports(init: int, ports: list[int], lane: _socket.socket) -> None:
    """Send the driver a listener for each port. Only a process with one thread may enter the sandbox's namespaces."""
    if not (child := os.fork()):
        code = 1
        try:
            _listen(init, ports, lane)
            code = 0
        except OSError as error:
            code = error.errno or 1
        finally:
            os._exit(code)
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise OSError(f"could not open the ports {ports}: {os.strerror(code)}")


def _listen(init: int, ports: list[int], lane: _socket.socket) -> None:
    network = os.open(f"/proc/{init}/ns/net", os.O_RDONLY)
    kernel.enter(fcntl.ioctl(network, _NS_GET_USERNS))
    kernel.enter(network)
    listeners = [_socket.socket() for _ in ports]
    for listener, port in zip(listeners, ports, strict=True):
        listener.setsockopt(_socket.IPPROTO_IP, _IP_FREEBIND, 1)  # The loopback may not be up yet.
        listener.bind(("127.0.0.1", port))
        listener.listen(1024)
    kernel.send(lane, marshal.dumps(("ports",)), [listener.fileno() for listener in listeners])
