// Single inferences, layer by layer: those that were kept whole, and those rebuilt from a sample.

const MAX_OFFERED = 12;
const MAX_PEERS = 255;
const NEAREST_PEERS = 15;

/** A row's own time lies around the rows inside it, but is drawn in one piece, so those must wait. */
function withoutOverlaps(spans) {
  let end = 0;
  return spans.toSorted((a, b) => a.start - b.start).map((span) => {
    end = Math.max(span.start, end) + span.ns;
    return { ...span, start: end - span.ns };
  });
}

/** Kept whole, with its trace id, its facts and the start of each row. */
function keptInference(network, index) {
  const { inferences, starts, times, calls } = network.timelines;
  const kept = inferences[index];
  const spans = () => {
    const [start, time, called] = [starts, times, calls].map((matrix) => matrix(index));
    const { wait_ns: wait = 0, inputs_ns: inputs = 0, planning_ns: planning = 0, resume_ns: resume = 0 } = kept.facts;
    // Only a part's length is measured. Inputs and planning come first, and resume comes last.
    const parts = { "(inputs)": [0, inputs], "(planning)": [inputs, planning], "(resume)": [kept.duration_ns - resume, resume] };
    const found = network.rows.flatMap(({ name, part }, row) => {
      const [from, ns] = part ? parts[name] ?? [] : [FIGURES[start[row]], FIGURES[time[row]]];
      return (part ? ns : time[row]) ? [{ row, start: wait + from, ns, calls: FIGURES[called[row]] }] : [];
    });
    return network.rows.some(({ parent }) => parent) ? withoutOverlaps(found) : found;
  };
  return { ...kept, shape: printable(kept.shape), spans };
}

/** A sample, by its index in a series. It has no starts, so its rows are laid end to end. */
function sampledInference({ rows }, series, index) {
  const spans = () => {
    if (!series.times) return [];
    const first = (row) => rows[row].part && ["(inputs)", "(planning)"].includes(rows[row].name);
    const ran = [...rows.keys()].filter((row) => FIGURES[series.times(row)[index]] >= (rows[row].part ? 1 : 0));
    let end = 0;
    return [...ran.filter(first), ...ran.filter((row) => !first(row))].map((row) => {
      const ns = FIGURES[series.times(row)[index]];
      return { row, start: (end += ns) - ns, ns, calls: FIGURES[series.calls?.(row)[index]] };
    });
  };
  return {
    position: series.position[index], latency_ns: series.duration_ns[index], facts: {}, spans,
    shape: printable(series.shapes[series.shape[index]]), phase: series.phases[series.phase[index] - 1] ?? "",
  };
}

/** The inference of this number, if the page has it. */
function inferenceAt({ network }, position) {
  const kept = network.timelines.inferences.findIndex((each) => each.position === position);
  if (kept >= 0) return keptInference(network, kept);
  const series = [network.series, network.whole].find((each) => each.position.includes(position));
  return series && sampledInference(network, series, series.position.indexOf(position));
}

/** The slowest inferences of a selection, with any that failed. Warm-up comes after the others. */
function slowInferences(selection) {
  const { network, series } = selection;
  const kept = network.timelines.inferences.map((_, i) => keptInference(network, i)).filter((x) => selection.holds(x));
  const slowest = [...selection.indices].sort((a, b) => series.duration_ns[b] - series.duration_ns[a]);
  const others = slowest.slice(0, MAX_OFFERED).filter((i) => !kept.some((x) => x.position === series.position[i]));
  const all = [...kept, ...others.map((i) => sampledInference(network, series, i))];
  all.sort((a, b) => Boolean(a.warm_up) - Boolean(b.warm_up) || b.latency_ns - a.latency_ns);
  return [...all.slice(0, MAX_OFFERED), ...all.slice(MAX_OFFERED).filter((x) => x.error).slice(0, MAX_OFFERED)];
}

/** The samples to judge an inference by: those of its shape, or else of the nearest fitted cost. */
function peersOf(inference, selection) {
  const { series, network } = selection;
  const others = [...selection.indices].filter((i) =>
    series.position[i] !== inference.position && selection.phaseAt(i) === inference.phase);
  const shape = series.shapes.map(printable).indexOf(inference.shape);
  const alike = others.filter((i) => series.shape[i] === shape);
  const fitted = series.fitted_ns[network.series.shape.indexOf(shape)];
  if (alike.length >= 3 || fitted === undefined) return spaced(alike.length ? alike : others, MAX_PEERS);
  const distance = (i) => Math.abs(series.fitted_ns[i] - fitted);
  return others.sort((a, b) => distance(a) - distance(b)).slice(0, NEAREST_PEERS);
}

/** The one of `peers` that has the median latency. */
function typicalOf(peers, selection) {
  const { duration_ns: durations, position } = selection.series;
  const middle = peers.toSorted((a, b) => durations[a] - durations[b])[(peers.length - 1) >> 1];
  return middle === undefined ? undefined : inferenceAt(selection, position[middle]);
}
