"""The socket, which is opened before anything slow is done."""

import errno
import socket

from localmla.errors import InputError, ResourceError
from localmla.server.access import Access, is_loopback


def listen(host: str, port: int, access: Access) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"--host is {host!r}. Give an address, like 127.0.0.1.") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not access.key and not is_loopback(str(address[0])):
        raise InputError(
            f"Other machines can reach {host}, so it needs a key. Pass --api-key, or set "
            "LOCALMLA_API_KEY."
        )
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ResourceError(
                f"Port {port} is in use. Stop the program that has it, or choose another --port."
            ) from None
        raise ResourceError(
            f"Nothing can listen on {host}, port {port}: {error.strerror}. Check --host and --port."
        ) from None
    # Connections inherit this. Without it, a token can wait 40 ms for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
