"""Fetches each path from the lab's server, prints its status, and saves its body."""

import asyncio
import pathlib
import sys

from aioquic.asyncio import QuicConnectionProtocol, connect
from aioquic.h3.connection import H3Connection
from aioquic.h3.events import HeadersReceived
from aioquic.quic.configuration import QuicConfiguration


class Client(QuicConnectionProtocol):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.http = H3Connection(self._quic)
        self.events = asyncio.Queue()

    def quic_event_received(self, event):
        for http_event in self.http.handle_event(event):
            self.events.put_nowait(http_event)

    async def get(self, path):
        headers = [
            (b":method", b"GET"),
            (b":scheme", b"https"),
            (b":authority", b"localhost"),
            (b":path", path.encode()),
        ]
        stream = self._quic.get_next_available_stream_id()
        self.http.send_headers(stream, headers, end_stream=True)
        self.transmit()
        status, body = None, bytearray()
        while True:
            event = await asyncio.wait_for(self.events.get(), 30)
            if isinstance(event, HeadersReceived):
                status = dict(event.headers)[b":status"].decode()
            else:
                body += event.data
            if event.stream_ended:
                return status, body


async def main():
    config = QuicConfiguration(alpn_protocols=["h3"], server_name="localhost")
    config.load_verify_locations("cert.pem")
    async with connect(
        "192.0.2.1", 4433, configuration=config, create_protocol=Client
    ) as client:
        for index, path in enumerate(sys.argv[1:]):
            status, body = await client.get(path)
            print(status)
            pathlib.Path(f"body-{index}").write_bytes(body)


asyncio.run(main())
