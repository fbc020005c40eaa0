// Each layer's achieved arithmetic against its arithmetic intensity.

const MAX_ROOFLINE_LAYERS = 300;
const BACKEND_INKS = ["blue", "amber", "violet", "green"];

function ratedLayers(selection) {
  const layers = leaves(selection.network, true).filter((line) => line.kind === "layer")
    .map((line) => ({ line, share: selection.share(line) }))
    .sort((a, b) => b.share - a.share).slice(0, MAX_ROOFLINE_LAYERS);
  return layers.map(({ line, share }) => {
    const [y, bandwidth] = ["flops", "bytes"].map((cost) => selection.rate(line, cost));
    const kind = [line.backend, selection.phase].filter(Boolean).join(" ");
    return { x: y / bandwidth, y, bandwidth, share, kind, name: line.id };
  }).filter(({ y, bandwidth }) => y && bandwidth && Number.isFinite(y));
}

/** A capture does not know the hardware's peaks, so the roof is that of the best layers. */
function renderRoofline({ main, phases }) {
  const points = (phases.length ? phases : [main]).flatMap(ratedLayers);
  byId("roofline").parentElement.hidden = byId("roofline-legend").hidden = !points.length;
  say("roofline-note", points.length
    ? "A dot's size is the layer's share of time. The roof is the best rate that any layer reached, not the hardware's limit."
    : "This source does not say how much arithmetic its layers do.");
  if (!points.length) return;

  const peak = highest(points.map(({ y }) => y));
  const bandwidth = highest(points.map((point) => point.bandwidth));
  const [min, max] = [0.5 / highest(points.map(({ x }) => 1 / x)), 2 * highest(points.map(({ x }) => x))];
  const roof = [min, peak / bandwidth, max].map((x) => ({ x, y: Math.min(peak, x * bandwidth) }));
  const datasets = gathered(points, ({ kind }) => kind).sort(([a], [b]) => collator.compare(a, b)).map(([kind, mine], i) => {
    const radii = mine.map(({ share }) => 3 + 12 * Math.sqrt(share));
    const ink = (phases.length && PHASE_INKS[kind.split(" ").at(-1)]) || BACKEND_INKS[i % BACKEND_INKS.length];
    const style = { pointRadius: radii, pointHoverRadius: radii, borderWidth: 1, backgroundColor: faint(ink, 0.35) };
    return dataset(printable(kind), ink, mine, style);
  });
  datasets.push(dataset("best seen", "soft", roof, { showLine: true, borderWidth: 1 }));
  const label = ({ raw: { name, x, y } }) => `${name}: ${prefixed(y, "FLOP/s")} at ${x.toPrecision(3)} FLOP a byte`;
  draw("roofline", "scatter", { datasets }, {
    scales: {
      x: { ...logarithmic(String), min, max, title: { display: true, text: "FLOP a byte" } },
      y: { ...logarithmic((rate) => trimmed(prefixed(rate, "FLOP/s"))), suggestedMax: peak * 1.5 },
    },
    plugins: { tooltip: { filter: ({ raw }) => "name" in raw, callbacks: { title: () => "", label } } },
  });
}
