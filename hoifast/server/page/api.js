// What all of the page's scripts share. Whatever comes from the server is shown as text, never as HTML.

const $ = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const controls = $("form").elements;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Calls to the server. Addresses are relative, so that the page works wherever the app is mounted.

const ENDPOINTS = { generate: "generations", inpaint: "edits", refine: "refinements" };
let apiKey = ""; // in memory only, and so gone with the tab

// An error with the `message`, `code` and `param` of the server's own.
const failure = (fields) => Object.assign(new Error(), fields);
const unreachable = () => Promise.reject(failure({ code: "unreachable" }));

async function call(path, options = {}) {
  const headers = { ...options.headers, ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const response = await fetch(path, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's refusal may not be JSON
  throw failure(body?.error ?? { message: `the server answered with HTTP status ${response.status}` });
}

function asForm(fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  return { body };
}

// The photo as the server reads it. Browsers differ on EXIF rotation, and few can show HEIC or TIFF.
async function preview(image) {
  return (await call("preview", { method: "POST", ...asForm({ image }) })).blob();
}

// Yields the events of one request. EventSource can neither post nor send a key.
async function* events(task, fields, signal) {
  const asJson = () => ({ body: JSON.stringify(fields), headers: { "Content-Type": "application/json" } });
  const content = task === "generate" ? asJson() : asForm(fields);
  const response = await call(`v1/images/${ENDPOINTS[task]}`, { method: "POST", signal, ...content });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pieces = []; // of the line that has not ended yet
  for (let chunk; !(chunk = await reader.read().catch(unreachable)).done; ) {
    const lines = chunk.value.split("\n");
    pieces.push(lines[0]);
    if (lines.length === 1) continue;
    lines[0] = pieces.join("");
    pieces = [lines.pop()];
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw failure(event.error);
      yield event;
    }
  }
}

function pngFile(base64, name) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new File([bytes], name, { type: "image/png" });
}
