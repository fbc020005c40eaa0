// The table of layers: sortable, searchable, with each layer's trend beside its figures.

const MAX_ROWS = 500;
const MAX_INDENTS = 12;

const COLUMNS = [
  { key: "name", title: "Layer" },
  { key: "share", title: "Share", figure: true, cell: shareCell },
  { key: "trend", title: "Trend", cell: (layer) => sparkline(layer.windows?.p50_ns ?? []) },
  { key: "p50_ns", title: "p50", figure: true, cell: (layer) => duration(layer.p50_ns) },
  { key: "p99_ns", title: "p99", figure: true, cell: (layer) => duration(layer.p99_ns) },
  { key: "calls", title: "Calls", figure: true, cell: (x) => (x.calls === null ? UNMEASURED : count(x.calls)) },
  { key: "op", title: "Op", cell: (layer) => layer.op ?? UNMEASURED },
  { key: "backend", title: "Backend", cell: backendCell },
  { key: "flops_per_second", title: "FLOP/s", figure: true, cell: (x) => prefixed(x.flops_per_second, "") },
  { key: "bytes_per_second", title: "Bytes/s", figure: true, cell: (x) => prefixed(x.bytes_per_second, "") },
  { key: "order", title: "Order", figure: true, cell: (layer) => layer.order },
];

/** The time that shares are of. A device's rows may overlap, and add up to more than the calls. */
function wholeNs(view) {
  const times = [...view.layers.map((layer) => layer.total_ns ?? 0), ...outsideLayers(view).map(([, ns]) => ns)];
  return Math.max(times.reduce((a, b) => a + b, 0), view.total_ns ?? 0, 1);
}

const outsideLayers = (view) => measuredParts(view.overhead_ns ?? { other: view.remainder_ns ?? null });

/** A view's layers, with all that the table sorts by. `runs` counts its successful inferences. */
function tableRows(view, runs, findings) {
  const totals = view.layers.map((layer) => layer.total_ns ?? 0);
  const whole = wholeNs(view);
  const depths = new Map();
  const largest = highest(totals) || 1;
  const windows = new Map((view.windows?.layers ?? []).map((layer) => [layerKey(layer), layer]));
  const blamed = new Set(findings.map((f) => layerKey({ name: f.layer, backend: f.backend })));
  return view.layers.map((layer, i) => {
    const key = layerKey(layer);
    const medians = (windows.get(key)?.p50_ns ?? []).filter((ns) => ns);
    depths.set(layer.name, (depths.get(layer.parent) ?? -1) + 1);
    return {
      depth: depths.get(layer.name), calls: runs ? layer.count / runs : null,
      ...layer, key, order: i + 1, windows: windows.get(key), blamed: blamed.has(key),
      share: layer.total_ns === null ? null : layer.total_ns / whole,
      bar: totals[i] / largest,
      trend: medians.length ? medians.at(-1) / medians[0] : null,
    };
  });
}

const cellClass = ({ key, figure }) => `${figure ? "figure" : ""} ${key === "calls" ? key : ""}`.trim();

function shareCell(layer) {
  const bar = element("span", {});
  bar.style.width = `${layer.bar * 100}%`;
  return element("span", {}, percent(layer.share), element("span", { className: "bar" }, bar));
}

function backendCell({ backend, fallbacks }) {
  const title = fallbacks.map((f) => printable(`${f.backend} declined it: ${f.reason}`)).join("\n");
  return element("span", { className: title ? "declined" : "", title }, backend);
}

/** From zero up, so that noise looks as small as it is. */
function sparkline(values) {
  const top = highest(values) || 1;
  const width = 110 / values.length;
  const steps = values.map((value, i) => `V${20 - (18 * (value ?? 0)) / top}H${width * (i + 1)}`);
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  path.setAttribute("d", `M0 20${steps.join("")}V20Z`);
  svg.setAttribute("class", "spark");
  svg.setAttribute("viewBox", "0 0 110 20");
  svg.setAttribute("preserveAspectRatio", "none");
  svg.append(path);
  return svg;
}

/** `choose` changes some of `choices` and redraws. Gives the number of rows that match. */
function drawLayers(rows, choices, choose) {
  const { sort, descending, search } = choices;
  const words = search.toLowerCase().split(/\s+/);
  const matching = rows.filter((layer) => {
    const text = [layer.name, layer.op, layer.backend, layer.module, ...layer.sources].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const names = new Intl.Collator("en", { numeric: true });
  matching.sort(({ [sort]: a }, { [sort]: b }) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return (typeof a === "string" ? names.compare(a, b) : a - b) * (descending ? -1 : 1);
  });

  const button = (text, onclick, title = "") =>
    element("button", { type: "button", className: "bare", onclick, title }, text);
  const head = byId("layers").tHead;
  if (!head.rows.length) head.append(element("tr", {}, ...COLUMNS.map((column) =>
    element("th", { className: cellClass(column) }, button(column.title, null)))));
  COLUMNS.forEach(({ key }, i) => {
    const cell = head.rows[0].cells[i];
    const largestFirst = !["name", "op", "backend", "order"].includes(key);
    cell.ariaSort = key !== sort ? null : descending ? "descending" : "ascending";
    cell.firstChild.onclick = () => choose({ sort: key, descending: key === sort ? !descending : largestFirst });
  });

  byId("layers").tBodies[0].replaceChildren(...matching.slice(0, MAX_ROWS).map((layer) => {
    const chart = () => {
      choose({ layer: layer.key });
      byId("latency-card").scrollIntoView({ block: "nearest" });
    };
    const name = layer.windows ? button(layer.name, chart, layer.sources.map(printable).join("\n")) : layer.name;
    const row = element("tr", {}, ...COLUMNS.map((column) =>
      element("td", { className: cellClass(column) }, column.cell ? column.cell(layer) : name)));
    // Indents mean something only while each row follows its parent.
    const indents = sort === "order" && !descending ? Math.min(layer.depth, MAX_INDENTS) : 0;
    if (indents) row.cells[0].style.paddingLeft = `${8 + 14 * indents}px`;
    else if (layer.parent) row.cells[0].append(element("small", {}, ` in ${layer.parent}`));
    row.classList.toggle("blamed", layer.blamed);
    row.classList.toggle("chosen", layer.key === choices.layer);
    return row;
  }));
  const repeats = rows.some((layer) => layer.parent || layer.calls > 1);
  byId("layers").classList.toggle("repeats", repeats);
  return matching.length;
}

/** The parts outside layers, as rows under them. */
function drawParts(view) {
  const largest = highest(view.layers.map((layer) => layer.total_ns)) || 1;
  const whole = wholeNs(view);
  byId("layers").tFoot.replaceChildren(...outsideLayers(view).map(([name, ns]) => element("tr", {},
    element("td", {}, `(${name})`),
    element("td", { className: "figure" }, shareCell({ share: ns / whole, bar: Math.min(ns / largest, 1) })),
    element("td", { colSpan: COLUMNS.length - 2 }, `${duration(ns)} in all`))));
}
