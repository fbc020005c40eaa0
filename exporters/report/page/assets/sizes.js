// Latency against the size of the input, with the cost that was fitted to it.

const MAX_DOTS = 1000;

function sizeDots(selection, sizes, label, ink) {
  const { series, indices } = selection.whole;
  const dots = spaced(indices, MAX_DOTS)
    .map((i) => ({ x: sizes[i], y: series.run_ns[i], position: series.position[i] }));
  return dataset(label, ink, dots, { pointRadius: 2.5, borderWidth: 0, backgroundColor: faint(ink, 0.5) });
}

/** The fit is of all sizes at once, so against one of them it is drawn through the median at each. */
function fittedCurve(selection, sizes, label, ink) {
  const { series, indices } = selection.whole;
  const points = gathered(indices, (i) => sizes[i])
    .map(([x, mine]) => ({ x, y: median(mine.map((i) => series.fitted_ns[i])) }));
  const style = { showLine: true, borderWidth: 1.5, usual: true, order: -1 };
  return dataset(label, ink, points.sort((a, b) => a.x - b.x), style);
}

function renderSizes({ network, main, baseline, phases }) {
  const options = network.whole.sizes.map(([name]) => [printable(name), name]);
  const [name, sizes] = network.whole.sizes.find(([each]) => printable(each) === view.size) ??
    network.whole.sizes[0] ?? [];
  byId("sizes-card").hidden = !sizes;
  if (!sizes) return;
  offer("choose-size", options, printable(name));
  const shown = phases.length ? phases : [main];
  const datasets = [
    ...(baseline ? [sizeDots(baseline, sizes, "A", "green")] : []),
    ...shown.map((x) => sizeDots(x, sizes, baseline ? "B" : x.phase || "inferences", PHASE_INKS[baseline ? "" : x.phase])),
    ...shown.map(({ phase }) =>
      fittedCurve(select(network, { phase }), sizes, `fitted ${phase || "cost"}`, phase === "prefill" ? "amber" : "ink")),
  ];
  const values = (some) => some.flatMap(({ data }) => data.map(({ y }) => y));
  const usual = datasets.flatMap((each) => (each.usual ? values([each]) : quantiles(values([each]), 0.8)));
  const label = ({ raw }) => `#${count(raw.position)}: ${duration(raw.y)} at ${count(raw.x)}`;
  const onClick = (_, hits) => {
    const dot = hits.map((hit) => datasets[hit.datasetIndex].data[hit.index]).find((hit) => "position" in hit);
    if (dot) queueMicrotask(() => choose({ inference: dot.position }));
  };
  draw("sizes", "scatter", { datasets }, {
    onClick,
    scales: {
      x: { title: { display: true, text: printable(name) }, ticks: { precision: 0, maxRotation: 0 } },
      y: timeAxis(usual, values(datasets), phases.length > 1),
    },
    plugins: { tooltip: { filter: ({ raw }) => "position" in raw, callbacks: { title: () => "", label } } },
  });
}
