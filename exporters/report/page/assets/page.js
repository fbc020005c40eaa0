// Works out what the reader's choices select, and has each part of the page drawn from that.

const page = JSON.parse(byId("data").textContent);

function load(data) {
  data.findings.forEach((finding, i) => (finding.number = i + 1));
  Object.assign(page, { data, opened: memo(4) });
}

/** The chosen network. Undefined while there is none, or a live page still has to fetch it. */
function chosenNetwork() {
  const { networks, findings, details, collector } = page.data;
  const named = networks.find(({ name }) => printable(name) === view.network)?.name;
  const name = named ?? findings[0]?.network ?? networks[0]?.name;
  // Or a live page would jump to the network of a process that connects later.
  if (collector && name !== undefined && !view.network) writeAddress({ network: printable(name) }, true);
  const found = details.find((each) => each.name === name);
  if (!found && named !== undefined && live.asking?.network !== view.network) renew();
  return found && page.opened(name, () => openNetwork(found));
}

/** `phases` has a selection for each phase of a generator, unless one phase alone is shown. */
function scopeOf(network) {
  const { position, sides } = network.whole;
  const captures = sides.length > 1 && [[position[0], position[sides[0] - 1]], [position[sides[0]], position.at(-1)]];
  const range = parseRange(view.range) ?? captures[1] ?? null;
  const before = parseRange(view.baseline) ?? captures[0] ?? null;
  const ofPhase = (phase) => select(network, { range, shape: view.shape, phase });
  let phase = network.phases.includes(view.phase) ? view.phase : "";
  // A mix of prefill and decode has no median worth comparing.
  if (before && !phase) phase = network.phases.toSorted((a, b) => ofPhase(b).totalNs - ofPhase(a).totalNs)[0] ?? "";
  const findings = page.data.findings.filter((finding) => finding.network === network.name);
  return {
    network, findings,
    main: ofPhase(phase),
    baseline: before && select(network, { range: before, shape: view.shape, phase }),
    phases: phase ? [] : network.phases.map(ofPhase).filter((selection) => selection.succeeded),
    blamed: new Set(findings.filter(({ layer }) => layer).map(({ layer }) => printable(layer))),
  };
}

/** Every shape that the samples have, the costliest first. */
function shapeOptions({ network, main }) {
  const { indices, series } = select(network, { phase: main.phase }).whole;
  const costs = gathered(indices, (i) => printable(series.shapes[series.shape[i]]))
    .map(([shape, mine]) => [shape, sum(mine.map((i) => series.weights[i] * series.duration_ns[i]))]);
  const shapes = costs.sort((a, b) => b[1] - a[1]).map(([shape]) => shape).filter(Boolean);
  if (view.shape && !shapes.includes(view.shape)) shapes.unshift(view.shape);
  if (shapes.length < 2 && !view.shape) return [];
  return [["", `All ${counted(shapes.length, "shape")}`], ...shapes.map((shape) => [shape, shape])];
}

function figuresOf(selection, mixed) {
  const { exact, succeeded, network } = selection;
  const [p50, p99] = selection.latency();
  const outside = leaves(network).filter((line) => line.kind === "part" && line.id !== "(not timed)");
  const outsideNs = selection.total({ rows: outside.flatMap((line) => line.rows) });
  const tokens = selection.phase && (selection.tokens() * 1e9) / selection.totalNs;
  return [
    ["Inferences", (selection.estimated ? "about " : "") + count(exact?.inferences ?? Math.round(succeeded))],
    ["Failed", exact?.failures && count(exact.failures)],
    ["Median", !mixed && duration(p50)],
    ["99th percentile", !mixed && duration(p99)],
    ["Mean", !mixed && duration(selection.totalNs / succeeded)],
    ["Total", duration(selection.totalNs)],
    ["Tokens a second", tokens && count(Number(tokens.toPrecision(3)))],
    ["Outside layers", outsideNs !== null && percent(outsideNs / selection.wholeNs)],
  ];
}

function renderHeading(scope) {
  const { network, main, baseline, phases } = scope;
  byId("network-name").replaceChildren(breakable(network.name));
  offer("choose-network", page.data.networks.map(({ name }) => [printable(name), name]), printable(network.name));
  const both = baseline || !network.phases.length ? [] : [["", "Prefill and decode"]];
  offer("choose-phase", [...both, ...network.phases.map((phase) => [phase, capitalised(phase)])], main.phase);
  offer("choose-shape", shapeOptions(scope), view.shape);

  const rows = baseline ? [["A", baseline], ["B", main]]
    : [[phases.length ? "All" : "", main], ...phases.map((selection) => [capitalised(selection.phase), selection])];
  const figures = rows.map(([, selection]) => figuresOf(selection, phases.length && selection === main));
  const used = [...figures[0].keys()].filter((i) => figures.some((row) => row[i][1]));
  byId("figures").replaceChildren(...rows.map(([name], row) => {
    const list = element("dl", { className: "figures", ariaLabel: name || null });
    describe(list, used.map((i) => [figures[row][i][0], figures[row][i][1] || UNMEASURED]));
    for (const pair of list.children) pair.classList.toggle("wide", pair.lastChild.textContent === UNMEASURED);
    return element("div", { className: `side ${baseline ? name : ""}` }, name ? element("b", {}, name) : null, list);
  }));
  const [before, after] = [baseline, main].map((selection) => selection?.latency()[0]);
  const root = baseline && treeOf(network, "");
  const inLayers = root && main.typical(root) - baseline.typical(root);
  const stalls = root && network.whole === network.series && view.measure !== "mean" && after - before > Math.max(2 * inLayers, before / 10);
  say("figures-note",
    before && after && `The median changed by ${signed(after - before)} (${growth(before, after)}).`,
    before && stalls && `The layers' medians changed by only ${signed(inLayers)}. Compare means to see their stalls.`,
    main.estimated && `Estimated from ${counted(main.whole.indices.length + (baseline?.whole.indices.length ?? 0), "sampled inference")}.`);
  byId("errors").replaceChildren(...(network.errors ?? []).map((error) =>
    element("li", {}, `${count(error.count)} failed with ${failureText(error)}.`)));
}

function render() {
  const focused = document.activeElement?.dataset.key;
  const network = chosenNetwork();
  renderFindings(page.data);
  renderProfiler(page.data);
  byId("network").hidden = !network;
  if (network) {
    const scope = scopeOf(network);
    const parts = [
      renderHeading, renderLatency, renderFlame, renderTable, renderSizes, renderTimelines, renderRoofline,
      renderProvenance,
    ];
    for (const part of parts) part(scope);
  }
  if (focused === undefined) return;
  const again = [...document.querySelectorAll("[data-key]")].find((node) => node.dataset.key === focused);
  (again ?? (focused.startsWith("frame") ? byId("flame").firstChild : null))?.focus({ preventScroll: true });
}

function listen() {
  const on = (id, changes) => (byId(id).onchange = ({ target }) => choose(changes(target)));
  on("choose-network", ({ value }) => opening(value));
  on("choose-phase", ({ value }) => ({ phase: value, shape: "", inference: "" }));
  on("choose-shape", ({ value }) => ({ shape: value, inference: "" }));
  on("choose-by", ({ value }) => ({ by: value, group: "" }));
  on("fold", ({ checked }) => ({ blocks: checked ? "" : "apart", zoom: "", group: "" }));
  for (const choice of ["measure", "size", "inference"]) on(`choose-${choice}`, ({ value }) => ({ [choice]: value }));
  byId("search").oninput = ({ target }) => choose({ search: target.value }, { replace: Boolean(view.search) });
  byId("whole").onclick = () => choose({ layer: "", group: "" });
  byId("clear").onclick = () => {
    choose({ range: "", baseline: "" });
    byId("range").querySelector("input").focus();
  };
  byId("flame").onkeydown = moveInFlame;
  listenForDrags(byId("latency"));
  matchMedia("(prefers-color-scheme: dark)").onchange = render;
  let width = innerWidth;
  onresize = () => width !== (width = innerWidth) && render();
  onpopstate = () => {
    readAddress();
    render();
  };
}

document.title = printable(`${page.title} · layertap`);
say("title", page.title);
load(page.data);
readAddress();
listen();
render();
if (page.data.collector) {
  showFreshness(page.data);
  if (!live.asking) live.timer = setTimeout(renewWhenSeen, RENEWAL_MS);
}
