// Fills the page from the report and the reader's choices, and keeps a live page up to date.

const REFRESH_MS = 3000;
const MAX_FINDINGS = 8;
const CAUSES = {
  layer_slower: "Slower layer", input_shape: "Input shape", cpu_contention: "CPU contention",
  backend_fallback: "Backend fallback", lock_wait: "Lock wait", model_changed: "Model changed",
};

const page = JSON.parse(byId("data").textContent);
const choices = {
  network: null, shape: "", layer: null, slow: "", sort: "share", descending: true, search: "",
  allFindings: false,
};

function choose(changes) {
  Object.assign(choices, changes);
  render();
}

function render() {
  const { networks, findings } = page.report;
  renderFindings(page.report);
  const name = choices.network ?? findings[0]?.network;
  const network = networks.find((each) => each.name === name) ?? networks[0];
  byId("network").hidden = !network;
  if (network) renderNetwork(network, findings.filter((f) => f.network === network.name));
}

function findingCard(kind, cost, unit, ...body) {
  const figure = element("div", { className: "cost" }, cost, element("small", {}, unit));
  return element("article", { className: `card finding ${kind}` }, figure, element("div", {}, ...body));
}

function when(finding) {
  const { cause, network, onset_inference: onset, onset_unix_ns: at, ended_inference: ended } = finding;
  let since = onset === null ? "not a change" : `since inference ${count(onset)}`;
  if (ended !== null) since = `from inference ${count(onset)} to ${count(ended)}`;
  return `${CAUSES[cause]} in ${network}, ${since}${at ? ` (${moment(at)})` : ""}`;
}

function renderFindings({ findings, standing, networks }) {
  const card = (kind, sign) => (finding) => findingCard(
    finding.delta_ns > 0 ? kind : "free", (finding.delta_ns > 0 ? sign : "") + duration(finding.delta_ns), "an inference",
    element("p", { className: "summary" }, finding.summary),
    element("p", { className: "when" }, when(finding)),
    element("ul", {}, ...finding.evidence.map((fact) => element("li", {}, fact))),
  );
  const cards = [...findings.map(card("change", "+")), ...standing.map(card("standing", ""))];
  if (!findings.length) {
    const judged = networks.some((network) => !network.too_few);
    const empty = networks.length ? "Too few inferences to tell whether anything changed." : "No inference has been seen.";
    const summary = element("p", { className: "summary" }, judged ? "Nothing changed." : empty);
    cards.unshift(judged ? findingCard("calm", "Steady", "", summary) : element("div", { className: "card" }, summary));
  }
  if (cards.length > MAX_FINDINGS && !choices.allFindings) {
    const rest = cards.splice(MAX_FINDINGS).length;
    const onclick = () => choose({ allFindings: true });
    cards.push(element("button", { type: "button", onclick }, `Show ${count(rest)} more`));
  }
  byId("findings").replaceChildren(...cards);
}

/** `options` are [value, caption]. A list that is open is left alone. */
function offer(id, options, value) {
  const select = byId(id);
  (select.closest("label") ?? select).hidden = options.length < 2;
  if (page.live && document.activeElement === select) return;
  select.replaceChildren(...options.map(([value, caption]) => element("option", { value }, caption)));
  select.value = value;
}

function list(id, facts) {
  byId(id).replaceChildren(...facts.filter(([, value]) => value).map(([term, value]) =>
    element("div", {}, element("dt", {}, term), element("dd", {}, value))));
}

function renderNetwork(network, findings) {
  const shape = network.shapes.find((each) => each.shape === choices.shape);
  const view = shape ?? network;
  const rows = tableRows(view, shape?.sampled ?? network.inferences - network.failures, findings);
  byId("network-name").textContent = printable(network.name);
  offer("choose-network", page.report.networks.map(({ name }) => [name, name]), network.name);
  offer("choose-shape", [["", "All shapes"], ...network.shapes.map((s) => [s.shape, s.shape])], shape?.shape ?? "");
  list("figures", [
    ["Inferences", count(network.inferences)],
    ["Failed", network.failures && count(network.failures)],
    ["Median", duration(network.p50_ns)],
    ["99th percentile", duration(network.p99_ns)],
    ["Layers", count(network.layers.length)],
    ["Outside layers", network.remainder_ns !== null && percent(network.remainder_ns / (network.total_ns || 1))],
  ]);

  const layer = rows.find((row) => row.key === choices.layer && row.windows);
  byId("latency-card").hidden = !view.windows;
  byId("whole").hidden = !layer;
  byId("latency-title").textContent = layer ? printable(`${layer.name} over time`) : "Latency over time";
  if (view.windows) drawLatency(view.windows, layer?.windows ?? view.windows, findings.map((f) => f.onset_inference));

  const matching = drawLayers(rows, choices, choose);
  drawParts(view);
  const sampled = network.facts?.sampled?.value;
  byId("layers-note").textContent = [
    matching ? "A trend is the median over time. Choose a layer to chart it above." : "No layer matches.",
    matching > MAX_ROWS ? `Showing ${MAX_ROWS} of ${count(matching)}: search to see others.` : "",
    network.layers_not_timed ? `Only whole calls were timed: ${printable(network.layers_not_timed)}.` : "",
    shape ? `Figures are from ${count(shape.sampled)} sampled inferences of this shape.` : "",
    sampled ? `Layers were timed in ${count(sampled)} inferences, which that may have slowed; the charts show those.` : "",
  ].join(" ");

  renderTimelines(network);
  renderRoofline(rows);
  renderProfiler(network, page.report.profiler);
}

function renderTimelines({ typical, slowest }) {
  const slow = slowest.find((each) => String(each.inference) === choices.slow) ?? slowest[0];
  const caption = (each) => `#${count(each.inference)}: ${duration(each.latency_ns)}`;
  offer("choose-slow", slowest.map((each) => [each.inference, caption(each)]), slow.inference);
  drawTimelines({ ...(typical && { Typical: typical }), [slow === slowest[0] ? "Slowest" : "Slow"]: slow });
  const place = slow.held_up_in ?? (slow.held_up_in_part && `(${slow.held_up_in_part})`);
  const parts = measuredParts(slow.overhead_ns).map(([name, ns]) => `${name} ${duration(ns)}`);
  const facts = otherFacts(slow.facts);
  byId("timelines-note").textContent = printable([
    `Inference ${count(slow.inference)} took ${duration(slow.latency_ns)}`,
    slow.usual_ns === null ? "" : `, against the usual ${duration(slow.usual_ns)}`,
    place ? `, and was held up in ${place}` : "",
    slow.cpu_ns === null ? "." : `. It had ${duration(slow.cpu_ns)} of CPU time.`,
    slow.error === null ? "" : ` It failed with ${slow.error}.`,
    slow.layers.length ? "" : " Its layers were not timed.",
    slow.sampled ? " It was sampled: timing its layers may have slowed it." : "",
    slow.shape ? ` Its input was ${slow.shape}.` : "",
    typical && typical.shape !== slow.shape ? ` The typical one's was ${typical.shape}.` : "",
    parts.length ? ` Outside layers: ${parts.join(", ")}.` : "",
    facts.length ? ` Facts: ${facts.join(", ")}.` : "",
    " Red marks a layer or a part that ran well over its usual time.",
    ` Trace ${slow.trace_id}.`,
  ].join(""));
}

function renderRoofline(rows) {
  const rated = rows.filter((layer) => layer.flops_per_second && layer.bytes_per_second);
  byId("roofline").parentElement.hidden = !rated.length;
  if (rated.length) drawRoofline(rated.sort((a, b) => b.share - a.share).slice(0, MAX_ROWS));
  byId("roofline-note").textContent = rated.length
    ? "A dot's size is the layer's share of time. The roof is the best rate that any layer reached, not the hardware's limit."
    : "This source does not say how much arithmetic its layers do.";
}

function loadText({ total_ns: total, parts_ns: parts, caches }) {
  const times = Object.entries(parts).filter(([, ns]) => ns).map(([name, ns]) => `${name} ${duration(ns)}`);
  const asked = Object.entries(caches).map(([name, { hits, misses }]) => `${name} ${count(hits)} of ${count(hits + misses)}`);
  return duration(total) + (times.length ? `: ${times.join(", ")}` : "") + (asked.length ? `. Cache hits: ${asked.join(", ")}` : "");
}

function renderProfiler(network, profiler) {
  const ofInference = (ns) => `${duration(ns)}, ${(100 * ns / (profiler.inference_ns || 1)).toFixed(2)}% of inference time`;
  const losses = Object.entries(profiler.dropped).map(([point, lost]) => `${count(lost)} at ${point}`);
  const { stamps, stamp_ns: each, background_cpu_ns: background } = profiler;
  list("profiler", [
    ["Clock reads", `about ${ofInference(stamps * each)}, estimated as ${count(stamps)} × ${each} ns`],
    ["Background CPU", background === null ? "not measured" : ofInference(background)],
    ["Inferences lost", losses.join(", ") || "none"],
    ["Networks forgotten", profiler.forgotten_networks && count(profiler.forgotten_networks)],
    ["Kept for analysis", `${count(network.sampled)} of ${count(network.inferences)} inferences`],
  ]);
  const { name, pid, host, software, versions, service } = network.latest_process;
  const others = network.processes > 1 ? ` and ${count(network.processes - 1)} more` : "";
  list("versions", [
    ["Process", `${name} (${pid})${host ? ` on ${host}` : ""}${others}`],
    ["Service", service],
    ["Settings", Object.entries(network.settings ?? {}).map((pair) => pair.join(" ")).join(", ")],
    ["Load", network.load && loadText(network.load)],
    ["Software", software],
    ["Weights", network.weights_hashes.map((hash) => hash.slice(0, 12)).join(", ")],
    ...versions,
  ]);
}

async function refresh() {
  if (!document.hidden) {
    const response = await fetch("report.json").catch(() => null);
    const report = response?.ok ? await response.json().catch(() => null) : null;
    byId("status").className = report ? "" : "stale";
    byId("status").textContent = report ? `Live, as of ${clock(Date.now() * 1e6)}` : "The collector is not answering";
    page.report = report ?? page.report;
    // Redrawing would take a selection, such as of a trace id, from under the reader.
    if (getSelection().isCollapsed) render();
  }
  setTimeout(refresh, REFRESH_MS);
}

document.title = printable(`${page.title} · layertap`);
byId("title").textContent = printable(page.title);
byId("choose-network").onchange = ({ target }) => choose({ network: target.value, layer: null });
byId("choose-shape").onchange = ({ target }) => choose({ shape: target.value });
byId("choose-slow").onchange = ({ target }) => choose({ slow: target.value });
byId("search").oninput = ({ target }) => choose({ search: target.value });
byId("whole").onclick = () => choose({ layer: null });
matchMedia("(prefers-color-scheme: dark)").onchange = render;
render();
if (page.live) {
  byId("status").textContent = "Live";
  setTimeout(refresh, REFRESH_MS);
}
