// Runs Perfetto's trace processor, which is built as a web worker, on standard input and output.
// Argument: the folder that holds engine_bundle.js.
const fs = require("fs");
const path = require("path");

const folder = process.argv[2];
Object.assign(globalThis, {
  self: globalThis,
  WorkerGlobalScope: class {},
  importScripts() {},
  location: { href: "worker" },
  // It reads its WebAssembly with this.
  XMLHttpRequest: class {
    open(_, name) {
      this.response = fs.readFileSync(path.join(folder, name));
    }
    send() {}
  },
});
console.log = console.error;
new Function("process", fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"))(undefined);

const port = { postMessage: (reply) => process.stdout.write(reply) };
self.onmessage({ data: port });
process.stdin.on("data", (data) => port.onmessage({ data }));
