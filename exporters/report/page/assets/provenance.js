// What ran the network, and what the profiler cost over all networks.

function loadText({ total_ns: total, parts_ns: parts, caches }) {
  const times = Object.entries(parts).filter(([, ns]) => ns).map(([name, ns]) => `${name} ${duration(ns)}`);
  const asked = Object.entries(caches).map(([name, { hits, misses }]) => `${name} ${count(hits)} of ${count(hits + misses)}`);
  return duration(total) + (times.length ? `: ${times.join(", ")}` : "") + (asked.length ? `. Cache hits: ${asked.join(", ")}` : "");
}

function processFacts({ latest_process: process, processes, settings, weights_hashes: hashes }) {
  const { name, pid, host, software, versions, service } = process;
  return new Map([
    ["Process", `${name} (${pid})${host ? ` on ${host}` : ""}${processes > 1 ? ` and ${count(processes - 1)} more` : ""}`],
    ["Service", service],
    ["Settings", Object.entries(settings).map((pair) => pair.join(" ")).join(", ")],
    ["Software", software],
    ["Weights", hashes.map((hash) => hash.replace("file:", "").slice(0, 12)).join(", ")],
    ["Versions", versions.map((pair) => pair.join(" ")).join(", ")],
  ]);
}

/** Of two captures, a fact that differs is shown for both. */
function renderProvenance({ network }) {
  const sides = network.ran.map(processFacts);
  const values = (term) => [...new Set(sides.map((side) => side.get(term)))].join(" → ");
  const kept = network.exact[""] && `${count(network.whole.position.length)} of ${counted(network.exact[""].inferences, "inference")}`;
  describe(byId("versions"), [
    ...[...sides[0].keys()].map((term) => [term, values(term)]),
    ["Load", network.load && loadText(network.load)],
    ["Samples", kept],
  ]);
}

function renderProfiler({ profiler, networks }) {
  byId("profiler-card").hidden = !profiler || !networks.length;
  if (!profiler) return;
  const ofInference = (ns) => `${duration(ns)}, ${((100 * ns) / (profiler.inference_ns || 1)).toFixed(2)}% of inference time`;
  const losses = Object.entries(profiler.dropped).map(([point, lost]) => `${count(lost)} at ${point}`);
  const { stamps, stamp_ns: each, background_cpu_ns: background } = profiler;
  say("profiler-title", "The profiler's own cost and losses" + (networks.length > 1 ? `, over all ${networks.length} networks` : ""));
  describe(byId("profiler"), [
    ["Clock reads", `about ${ofInference(stamps * each)}, estimated as ${count(stamps)} × ${each} ns`],
    ["Background CPU", background === null ? "not measured" : ofInference(background)],
    ["Inferences lost", losses.join(", ") || "none"],
    ["Networks forgotten", profiler.forgotten_networks && count(profiler.forgotten_networks)],
  ]);
}
