// Fetches `/file`, pauses after its first bytes, and logs the SHA-256 of all that came.
// @ts-check
/// <reference lib="dom" />

/** @param {number} pauseMs @returns {Promise<string>} */
async function download(pauseMs) {
  const { body } = await fetch("/file");
  if (!body) throw new Error("there is no body");
  const reader = body.getReader();
  const chunks = [];
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    chunks.push(read.value);
    if (chunks.length === 1) {
      console.log("download started");
      await new Promise((resolve) => setTimeout(resolve, pauseMs));
    }
  }
  const digest = await crypto.subtle.digest("SHA-256", await new Blob(chunks).arrayBuffer());
  return Array.from(new Uint8Array(digest), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

const outcome = await download(Number(location.search.slice(1))).catch(String);
console.log(`download ended: ${outcome}`);
export {};
