"""Looks for a `localmla serve` on this computer."""

import asyncio

from localmla.errors import InputError
from localmla.tui.backends.backend import Backend

_HOST = "127.0.0.1"
_PATIENCE_S = 2


async def find_server(port: int, api_key: str | None) -> Backend | None:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(_HOST, port), _PATIENCE_S)
        writer.close()
        # Most starts end above, and are spared this import.
        from localmla.tui.backends.remote import RemoteBackend

        server = RemoteBackend(f"http://{_HOST}:{port}", api_key)
    except (OSError, InputError):
        return None
    if await server.is_ours(_PATIENCE_S):
        return server
    await server.close()
    return None
