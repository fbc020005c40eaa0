// What the charts share. Each is made once, and redrawn in place as choices or live data change.

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const faint = (name, alpha) => Chart.helpers.color(colour(name)).alpha(alpha).rgbString();

const PHASE_INKS = { prefill: "violet", decode: "blue", "": "blue" };

function draw(id, type, data, options, plugins = []) {
  Object.assign(Chart.defaults, { color: colour("soft"), borderColor: colour("line") });
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  Chart.defaults.plugins.legend.display = false;
  if (byId(`${id}-legend`)) drawLegend(id, data.datasets);
  options = { animation: false, maintainAspectRatio: false, ...options };
  const chart = Chart.getChart(id);
  if (chart) Object.assign(chart, { data, options }).update();
  else new Chart(id, { type, data, options, plugins });
}

/** Buttons that hide and show a chart's series. Unlike the library's legend, a keyboard reaches them. */
function drawLegend(id, datasets) {
  const hidden = view.hide.split("\n").filter(Boolean);
  byId(`${id}-legend`).replaceChildren(...datasets.map((dataset) => {
    const key = `${id} ${dataset.label}`;
    dataset.hidden = hidden.includes(key);
    const others = dataset.hidden ? hidden.filter((each) => each !== key) : [...hidden, key];
    const swatch = element("i", {});
    swatch.style.background = dataset.borderColor;
    const properties = { className: "bare", ariaPressed: !dataset.hidden };
    return button(key, () => choose({ hide: others.join("\n") }), properties, swatch, dataset.label);
  }));
}

function dataset(label, ink, data, more = {}) {
  const line = colour(ink);
  return { label, data, borderColor: line, backgroundColor: line, borderWidth: 2, pointRadius: 0, ...more };
}

/** A logarithmic axis with ticks at 1, 2 and 5, or only at 1 if it spans much. */
function logarithmic(text) {
  const leading = (tick) => Number(tick.value.toExponential(3).split("e")[0]);
  const afterBuildTicks = (axis) => {
    const wanted = axis.max / axis.min > 300 ? [1] : [1, 2, 5];
    axis.ticks = axis.ticks.filter((tick) => wanted.includes(leading(tick)));
  };
  return { type: "logarithmic", afterBuildTicks, ticks: { callback: text, maxRotation: 0 } };
}

/**
 * An axis of time. `usual` are the values that must be seen and `all` the rest too, because a few
 * stalls must not flatten them. Prefill and decode are so far apart that they need a `log` scale.
 */
function timeAxis(usual, all, log) {
  const text = (ns) => trimmed(duration(ns));
  const ceiling = 2 * highest(usual);
  const max = highest(all) > ceiling ? ceiling : undefined;
  if (log) return { ...logarithmic(text), max };
  return { type: "linear", beginAtZero: true, max, ticks: { callback: text, maxTicksLimit: 6, includeBounds: false } };
}
