// Unpacks a network's sampled inferences, as `packing.py` and `series.py` wrote them.

const STEPS_PER_DOUBLING = 1024;

/** The figure of each code. Code 0 stands for none. */
const FIGURES = Float64Array.from({ length: 1 << 16 }, (_, code) =>
  (code ? Math.round(2 ** ((code - 1) / STEPS_PER_DOUBLING) - 1) : NaN));

/** Returns a function that gives the codes of one row of a packed matrix. */
function unpack({ width, places, codes }) {
  const text = atob(codes);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const words = new Uint16Array(bytes.buffer);
  return (row) => words.subarray(places[row] * width, (places[row] + 1) * width);
}

function unpacked(holder, names) {
  return { ...holder, ...Object.fromEntries(names.map((name) => [name, holder[name] && unpack(holder[name])])) };
}

/** A cache of at most `most` values, as a function of a key and of how to compute its value. */
function memo(most = Infinity) {
  const known = new Map();
  return (key, compute) => {
    if (!known.has(key)) {
      if (known.size >= most) known.delete(known.keys().next().value);
      known.set(key, compute());
    }
    return known.get(key);
  };
}

/** Adds `weights` to a series: how many of the `succeeded` inferences each sample stands for. */
function weighted(series, succeeded) {
  const complete = series.count.length === succeeded;
  const counted = sum(series.count);
  return { ...series, complete, weights: series.count.map((n) => (complete ? 1 : (n * succeeded) / counted)) };
}

/** `series` has the samples whose layers were timed. `whole` also has those timed only as a whole. */
function openNetwork(details) {
  const all = details.exact[""];
  const succeeded = all ? all.inferences - all.failures : sum((details.series.whole ?? details.series).count);
  const series = weighted(unpacked(details.series, ["times", "calls", "flops", "bytes"]), succeeded);
  const whole = series.whole ? weighted(series.whole, succeeded) : series;
  return {
    ...details, series, whole,
    timelines: unpacked(details.timelines, ["starts", "times", "calls"]),
    phases: whole.phases.filter((name, i) => details.exact[name] || whole.phase.includes(i + 1)),
    extent: [whole.position[0] ?? 0, whole.position.at(-1) ?? 0],
    selections: memo(16),
    trees: memo(8),
  };
}

/** Quantiles of the values that are not NaN. The median of an even number is the mean of two. */
function quantiles(values, ...fractions) {
  const sorted = Float64Array.from(values).sort();
  let known = sorted.length;
  while (known && Number.isNaN(sorted[known - 1])) known--;
  return fractions.map((fraction) => {
    if (!known) return null;
    if (fraction === 0.5) return (sorted[(known - 1) >> 1] + sorted[known >> 1]) / 2;
    return sorted[Math.ceil(fraction * known) - 1];
  });
}

const median = (values) => quantiles(values, 0.5)[0];

/** Cuts `length` samples into at most `most` windows of about equal size, as [start, end] pairs. */
function windowsOf(length, most) {
  const windows = length < 12 ? length : Math.min(most, length >> 1);
  const edge = (i) => Math.floor((i * length) / windows);
  return Array.from({ length: windows }, (_, i) => [edge(i), edge(i + 1)]);
}

/** At most `most` of the items, evenly spaced. */
const spaced = (items, most) => [...items].filter((_, n) => n % Math.ceil(items.length / most) === 0);
