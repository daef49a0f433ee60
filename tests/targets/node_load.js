// Keeps the JIT, the collector and the thread pool busy, and checks the results.
const assert = require("assert"), readline = require("readline"), util = require("util"), zlib = require("zlib");

let waiting = 0;
readline.createInterface({ input: process.stdin }).on("line", () => waiting++).on("close", process.exit);
console.log("ready");
(async () => {
  for (let round = 0; ; round++) {
    const asked = waiting, values = Array.from({ length: 5000 }, (_, index) => ({ value: index + round }));
    const packed = await util.promisify(zlib.deflate)(JSON.stringify(values));
    const sum = JSON.parse(zlib.inflateSync(packed)).reduce((total, { value }) => total + value, 0);
    assert.strictEqual(sum, 5000 * round + (4999 * 5000) / 2);
    if (asked) waiting--, console.log("ok");
  }
})();
