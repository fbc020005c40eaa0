// Hosts Perfetto's WebAssembly engine, which expects to be a web worker, with its RPC on stdio.
const { readFileSync } = require("node:fs");
const { basename, join } = require("node:path");
const { runInNewContext } = require("node:vm");

const read = (name) => readFileSync(join(process.argv[2], basename(name)));

class XMLHttpRequest {
  status = 200;
  open(_method, url) {
    this.response = new Uint8Array(read(url)).buffer;
  }
  send() {}
}

const worker = {
  XMLHttpRequest, TextDecoder, TextEncoder, URL, Uint8Array,
  clearTimeout, crypto, performance, setTimeout,
  WorkerGlobalScope: class {},
  console: new console.Console(process.stderr),
  importScripts() {},
  location: { href: "file:///engine_bundle.js" },
};
worker.self = worker;
runInNewContext(read("engine_bundle.js").toString(), worker);

const port = { postMessage: (bytes) => process.stdout.write(Buffer.from(bytes)) };
worker.onmessage({ data: port });
setImmediate(() => process.stdin.on("data", (data) => port.onmessage({ data: new Uint8Array(data) })));
