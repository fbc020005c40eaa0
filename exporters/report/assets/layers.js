// The table of layers: sortable, searchable, with each layer's trend beside its figures.

const MAX_ROWS = 500;

const COLUMNS = [
  { key: "name", title: "Layer" },
  { key: "share", title: "Share", figure: true, cell: shareCell },
  { key: "trend", title: "Trend", cell: (layer) => sparkline(layer.windows?.p50_ns ?? []) },
  { key: "p50_ns", title: "p50", figure: true, cell: (layer) => duration(layer.p50_ns) },
  { key: "p99_ns", title: "p99", figure: true, cell: (layer) => duration(layer.p99_ns) },
  { key: "op", title: "Op", cell: (layer) => layer.op ?? UNMEASURED },
  { key: "backend", title: "Backend", cell: backendCell },
  { key: "flops_per_second", title: "FLOP/s", figure: true, cell: (x) => prefixed(x.flops_per_second, "") },
  { key: "bytes_per_second", title: "Bytes/s", figure: true, cell: (x) => prefixed(x.bytes_per_second, "") },
  { key: "order", title: "Order", figure: true, cell: (layer) => layer.order },
];

/** A view's layers, with all that the table sorts by. */
function tableRows(view, remainderNs, findings) {
  const totals = view.layers.map((layer) => layer.total_ns ?? 0);
  const whole = totals.reduce((a, b) => a + b, remainderNs) || 1;
  const largest = highest(totals) || 1;
  const windows = new Map((view.windows?.layers ?? []).map((layer) => [layerKey(layer), layer]));
  const blamed = new Set(findings.map((f) => layerKey({ name: f.layer, backend: f.backend })));
  return view.layers.map((layer, i) => {
    const key = layerKey(layer);
    const medians = (windows.get(key)?.p50_ns ?? []).filter((ns) => ns);
    return {
      ...layer, key, order: i + 1, windows: windows.get(key), blamed: blamed.has(key),
      share: layer.total_ns === null ? null : layer.total_ns / whole,
      bar: totals[i] / largest,
      trend: medians.length ? medians.at(-1) / medians[0] : null,
    };
  });
}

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
    const text = [layer.name, layer.op, layer.backend, ...layer.sources].join(" ").toLowerCase();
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
    element("th", { className: column.figure ? "figure" : "" }, button(column.title, null)))));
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
    const row = element("tr", {}, ...COLUMNS.map(({ figure, cell }) =>
      element("td", { className: figure ? "figure" : "" }, cell ? cell(layer) : name)));
    row.classList.toggle("blamed", layer.blamed);
    row.classList.toggle("chosen", layer.key === choices.layer);
    return row;
  }));
  return matching.length;
}
