// The client of webtransport_echo.rs, for webtransport_echo.html.
// @ts-check
/// <reference lib="dom" />

/** @param {string} line */
function log(line) {
  document.getElementById("log")?.append(`${line}\n`);
  console.log(line);
}

/** @param {WebTransport} session @param {number} count */
async function echoDatagrams(session, count) {
  const writer = session.datagrams.writable.getWriter();
  const reader = session.datagrams.readable.getReader();
  for (let serial = 0; serial < count; serial++) {
    const text = `datagram ${serial} `.repeat(50);
    const send = () => writer.write(new TextEncoder().encode(text));
    // A datagram may be lost, so each is sent until it comes back.
    const retry = setInterval(send, 500);
    await send();
    while (new TextDecoder().decode((await reader.read()).value) !== text);
    clearInterval(retry);
  }
  log(`${count} datagrams came back`);
}

/** @param {WebTransport} session @param {string} text */
async function echoStream(session, text) {
  const stream = await session.createBidirectionalStream();
  const [echo] = await Promise.all([
    new Response(stream.readable).text(),
    new Blob([text]).stream().pipeTo(stream.writable),
  ]);
  log(echo === text ? `a stream of ${text.length} bytes came back` : "the stream was damaged");
}

async function main() {
  try {
    const query = new URLSearchParams(location.search);
    const hash = Uint8Array.from(query.get("hash")?.match(/\w\w/g) ?? [], (hex) => parseInt(hex, 16));
    const session = new WebTransport(query.get("url") ?? "", {
      serverCertificateHashes: [{ algorithm: "sha-256", value: hash }],
    });
    await session.ready;
    await echoDatagrams(session, 200);
    await echoStream(session, "0123456789".repeat(100_000));
    session.close();
  } catch (error) {
    log(`${error}`);
  }
  log("the echo is over");
}

main();
