// Runs a kernel and a resident graph over REST, with nothing but Node 18 or later.
//
//     AIOGPU_URL=http://127.0.0.1:8000 AIOGPU_TOKEN=... node examples/rest_client.mjs

import assert from "node:assert/strict";

const url = process.env.AIOGPU_URL ?? "http://127.0.0.1:8000";

async function call(method, path, body) {
  const response = await fetch(url + path, {
    method,
    headers: { Authorization: `Bearer ${process.env.AIOGPU_TOKEN}` },
    body: body && JSON.stringify(body),
  });
  const reply = response.status === 204 ? null : await response.json();
  if (!response.ok) throw new Error(`${reply.type}: ${reply.error}`);
  return reply;
}

const { id: kernel } = await call("POST", "/v1/kernels", {
  source: "__global__ void add(const float* x, float* sum) { sum[threadIdx.x] += x[threadIdx.x]; }",
});

let job = await call("POST", "/v1/jobs", { kernel, args: [[1, 2, 3], [10, 20, 30]], block: 3 });
while (job.state !== "done") job = await call("GET", `/v1/jobs/${job.id}?wait=30`);
assert.deepEqual(job.outputs, [[11, 22, 33]]);
console.log("job:", ...job.outputs[0]);

const port = { shape: 3, dtype: "float32" };
const { id: graph } = await call("POST", "/v1/graphs", {
  inputs: { x: port },
  outputs: { sum: port },
  steps: [{ kernel, args: [{ port: "x" }, { port: "sum" }], block: 3 }],
  lifetime: 60,
});
for (const x of [[1, 2, 3], [1, 1, 1]]) {
  const { iteration, outputs } = await call("POST", `/v1/graphs/${graph}/step`, { inputs: { x } });
  console.log(`iteration ${iteration}:`, ...outputs.sum);
}
await call("DELETE", `/v1/graphs/${graph}`);
await call("DELETE", `/v1/kernels/${kernel}`);
