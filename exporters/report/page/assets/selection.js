// The figures of the inferences that a range, a shape and a phase select.

function select(network, { range = null, shape = "", phase = "" }) {
  const filter = { range, shape, phase };
  return network.selections(JSON.stringify(filter), () => new InferenceSelection(network, filter));
}

/** The samples of one series that a filter selects. */
class SampleSelection {
  constructor(series, filter) {
    Object.assign(this, { series, ...filter });
    const shapes = series.shapes.map(printable);
    this.indices = Uint32Array.from(series.position.keys()).filter((i) => this.holds({
      position: series.position[i], shape: shapes[series.shape[i]], phase: this.phaseAt(i),
    }));
    this.weights = this.column(series.weights);
  }

  holds({ position, shape, phase }) {
    const inRange = !this.range || (position >= this.range[0] && position <= this.range[1]);
    return inRange && (!this.shape || shape === this.shape) && (!this.phase || phase === this.phase);
  }

  phaseAt(index) {
    return this.series.phases[this.series.phase[index] - 1] ?? "";
  }

  /** The selected samples' entries of a column of the series. */
  column(values) {
    return Float64Array.from(this.indices, (i) => values[i]);
  }

  /** A column's sum over all the inferences that the selected samples stand for. */
  estimatedSum(values) {
    return this.indices.reduce((total, i, n) => total + this.weights[n] * values[i], 0);
  }
}

/**
 * All inferences, and all of one phase, have exact figures. Others are worked out from the samples:
 * the figures of layers from those whose layers were timed, and the figures of calls from `whole`.
 * A `line` is anything with `rows`, whose times add up; see `lines.js`.
 */
class InferenceSelection extends SampleSelection {
  #cached = new Map();

  constructor(network, filter) {
    const { series } = network;
    super(series, filter);
    const whole = network.whole === series ? this : new SampleSelection(network.whole, filter);
    Object.assign(this, { network, whole });
    this.exact = filter.range || filter.shape ? undefined : network.exact[filter.phase];
    this.estimated = !this.exact && !network.whole.complete;
    this.succeeded = this.exact ? this.exact.inferences - this.exact.failures : sum(whole.weights);
    if (whole !== this) {
      const scale = this.succeeded / sum(this.weights);
      this.weights = this.weights.map((weight) => weight * scale);
    }
    this.rowTotals = this.exact?.rows.total_ns ?? network.rows.map((_, row) => this.#total(series.times(row)));
    this.totalNs = this.exact ? this.exact.total_ns : whole.estimatedSum(whole.series.duration_ns);
    // A device's rows may overlap, and add up to more than the calls.
    const sameCalls = this.exact || whole === this;
    this.wholeNs = Math.max(sum(this.rowTotals), sameCalls ? this.totalNs ?? 0 : 0, 1);
  }

  /** The median and the 99th percentile of whole calls. */
  latency() {
    if (this.exact) return [this.exact.p50_ns, this.exact.p99_ns];
    return quantiles(this.whole.column(this.whole.series.duration_ns), 0.5, 0.99);
  }

  tokens() {
    return this.exact?.facts[`${this.phase}_tokens`] ?? this.whole.estimatedSum(this.whole.series.tokens);
  }

  /** Null if the line never ran, or was never timed. */
  total(line) {
    let total = null;
    for (const row of line.rows) if (this.rowTotals[row] !== null) total += this.rowTotals[row];
    return total;
  }

  share(line) {
    return this.total(line) === null ? null : this.total(line) / this.wholeNs;
  }

  /** The line's time in each selected sample; NaN where none of its rows ran. */
  times(line) {
    const { indices } = this;
    const times = new Float64Array(indices.length).fill(NaN);
    for (const row of line.rows) {
      const codes = this.series.times(row);
      for (let i = 0; i < indices.length; i++) {
        const code = codes[indices[i]];
        if (code) times[i] = (times[i] || 0) + FIGURES[code];
      }
    }
    return times;
  }

  /** The median and the 99th percentile of the line, in the inferences in which it ran. */
  spread(line) {
    const [row] = line.rows;
    if (this.exact && line.rows.length === 1 && line.kind === "layer") {
      return [this.exact.rows.p50_ns[row], this.exact.rows.p99_ns[row]];
    }
    return this.#once("spread", line, () => quantiles(this.times(line), 0.5, 0.99));
  }

  /** The line's time in one inference, by the `measure` "mean" or else by the medians of its layers. */
  typical(line, measure) {
    if (measure === "mean") return (this.total(line) ?? 0) / (this.succeeded || 1);
    return this.#once("typical", line, () => (line.children
      ? sum(line.children.map((child) => this.typical(child)))
      : median(this.times(line).map((ns) => ns || 0)) ?? 0));
  }

  /** The line's medians over time. */
  trend(line) {
    return this.#once("trend", line, () => {
      const times = this.times(line);
      return windowsOf(times.length, 32).map((window) => median(times.subarray(...window)));
    });
  }

  /** Calls in one inference. */
  calls(line) {
    return sum(line.rows.map((row) => this.#calls(row))) / this.succeeded;
  }

  /** The line's `cost`, "flops" or "bytes", a second. Rows whose cost is unknown are left out. */
  rate(line, cost) {
    return this.#once(cost, line, () => {
      const known = line.rows.map((row) => [this.#cost(row, cost), this.rowTotals[row]]).filter(([x]) => x >= 0);
      return (sum(known.map(([x]) => x)) * 1e9) / sum(known.map(([, ns]) => ns)) || null;
    });
  }

  /** The backends that ran the line, in the order in which they began to. */
  backends(line) {
    const ran = line.rows.filter((row) => this.rowTotals[row] !== null && this.network.rows[row].backend);
    const start = (row) => this.indices.findIndex((i) => this.series.times(row)[i]);
    if (line.kind === "layer") ran.sort((a, b) => start(a) - start(b));
    return [...new Set(ran.map((row) => this.network.rows[row].backend))];
  }

  #calls(row) {
    if (this.exact) return this.exact.rows.count[row];
    const [times, calls] = [this.series.times(row), this.series.calls?.(row)];
    return this.indices.reduce((total, i, n) => total + this.weights[n] * (calls ? FIGURES[calls[i]] : times[i] > 0), 0);
  }

  #cost(row, cost) {
    if (this.exact) return (this.exact.rows[cost][row] ?? NaN) * this.#calls(row);
    const { series, weights } = this;
    const [times, calls, costs] = [series.times(row), series.calls?.(row), series[cost](row)];
    const each = (i) => (calls ? FIGURES[calls[i]] : 1) * FIGURES[costs[series.cost_column[i]]];
    return this.indices.reduce((total, i, n) => (times[i] ? total + weights[n] * each(i) : total), 0);
  }

  #total(codes) {
    const { indices, weights } = this;
    let [total, ran] = [0, false];
    for (let n = 0; n < indices.length; n++) {
      const code = codes[indices[n]];
      if (code) total += weights[n] * FIGURES[code];
      ran ||= code > 0;
    }
    return ran ? total : null;
  }

  #once(figure, line, compute) {
    if (!this.#cached.has(figure)) this.#cached.set(figure, new WeakMap());
    const known = this.#cached.get(figure);
    if (!known.has(line)) known.set(line, compute());
    return known.get(line);
  }
}
