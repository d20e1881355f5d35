// The page of `bench browsers`. Once it has loaded, it fetches the large files at once, and logs
// what came when. `page.rs` reads that line, and has the same checksum.
// @ts-check
/// <reference lib="dom" />
/// <reference lib="dom.iterable" />

const EMPTY_CHECKSUM = 0x811c9dc5;

/** FNV-1a. @param {ArrayLike<number>} bytes @param {number} sum */
function checksum(bytes, sum = EMPTY_CHECKSUM) {
  for (let index = 0; index < bytes.length; index++) {
    sum = Math.imul(sum ^ bytes[index], 0x01000193);
  }
  return sum >>> 0;
}

/** @param {HTMLImageElement} image */
function checksumOfPixels(image) {
  const { naturalWidth: width, naturalHeight: height } = image;
  const context = new OffscreenCanvas(width, height).getContext("2d");
  if (!context) throw new Error("there is no canvas");
  context.drawImage(image, 0, 0);
  return checksum(context.getImageData(0, 0, width, height).data);
}

/** @param {string} url @param {number} started */
async function download(url, started) {
  const response = await fetch(url);
  const headers = performance.now() - started;
  if (!response.ok || !response.body) throw new Error(`${url}: status ${response.status}`);

  const reader = response.body.getReader();
  let firstByte;
  let sum = EMPTY_CHECKSUM;
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    firstByte ??= performance.now() - started;
    sum = checksum(read.value, sum);
  }
  return { sum, times: { headers, firstByte, lastByte: performance.now() - started } };
}

// Browsers hold images back for a script in the markup. This script is asked for once images fill
// the path, so only the server can put it first.
/** @type {Promise<number>} */
const lateScriptTime = new Promise((resolve) => {
  const script = document.createElement("script");
  script.src = "late.js";
  script.fetchPriority = "high";
  document.addEventListener("load", (event) => {
    if (!(event.target instanceof HTMLImageElement) || script.isConnected) return;
    const started = performance.now();
    script.onload = script.onerror = () => resolve(performance.now() - started);
    document.head.append(script);
  }, { capture: true });
});

async function measure() {
  const loadedAt = performance.now();
  const { script = "", late = "", files = "" } = document.documentElement.dataset;
  const downloads = await Promise.all(files.split(" ").map((url) => download(url, loadedAt)));

  const [page, ...resources] = /** @type {PerformanceResourceTiming[]} */ ([
    ...performance.getEntriesByType("navigation"),
    ...performance.getEntriesByType("resource"),
  ]);
  const scriptTiming = resources.find((resource) => resource.name.endsWith("/script.js"));
  return {
    script: (scriptTiming?.responseEnd ?? NaN) - page.fetchStart,
    lateScript: await lateScriptTime,
    load: loadedAt - page.fetchStart,
    files: downloads.map(({ times }) => times),
    protocols: [...new Set([page, ...resources].map((timing) => timing.nextHopProtocol))],
    checksums: [
      ...[script, late].map((text) => checksum(new TextEncoder().encode(text))),
      ...[...document.images].map(checksumOfPixels),
      ...downloads.map(({ sum }) => sum),
    ],
  };
}

addEventListener("load", async () => {
  const outcome = await measure().catch((error) => ({ error: String(error) }));
  // Each browser quotes a logged string in its own way, but none changes these characters.
  console.log(`outcome<${JSON.stringify(outcome).replaceAll('"', "|")}>`);
});
