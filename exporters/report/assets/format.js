// Writes quantities for people, and builds elements. Text only ever becomes a text node.

const UNMEASURED = "–";

const byId = (id) => document.getElementById(id);

/** `text` with control and direction characters spelt out. */
function printable(text) {
  const spell = (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return String(text).replace(/[\p{Cc}\p{Cf}\p{Cs}]/gu, spell);
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  const shown = children.filter((child) => child !== null && child !== false);
  node.append(...shown.map((child) => (child instanceof Node ? child : printable(child))));
  return node;
}

function scaled(value, units) {
  if (value === null || value === undefined) return UNMEASURED;
  const [unit, size] = units.find(([, size]) => Math.abs(value) >= size * 0.9995) ?? units.at(-1);
  const figure = value / size;
  return `${Math.abs(figure) >= 99.95 || size === 1 ? figure.toFixed(0) : figure.toPrecision(3)} ${unit}`;
}

const duration = (ns) => scaled(ns, [["s", 1e9], ["ms", 1e6], ["µs", 1e3], ["ns", 1]]);
const prefixed = (value, unit) =>
  scaled(value, [[`T${unit}`, 1e12], [`G${unit}`, 1e9], [`M${unit}`, 1e6], [`k${unit}`, 1e3], [unit, 1]]);
const count = (n) => n.toLocaleString("en");
const percent = (share) => (share === null ? UNMEASURED : `${(share * 100).toFixed(1)}%`);
const clock = (unixNs) => new Date(unixNs / 1e6).toLocaleTimeString("en-GB");
const moment = (unixNs) =>
  new Date(unixNs / 1e6).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });

/** For axes, where "2.00 ms" says no more than "2 ms". */
const trimmed = (text) => text.replace(/^0 .*/, "0").replace(/\.0+ /, " ").replace(/(\.\d*[1-9])0+ /, "$1 ");

/** Names and times of the parts outside layers that were measured. */
const measuredParts = (overheadNs) => Object.entries(overheadNs ?? {}).filter(([, ns]) => ns !== null);

/** `facts` maps names to {unit, value}. Those that the page shows elsewhere are left out. */
function otherFacts(facts) {
  const elsewhere = ["wait_ns", "cpu_ns", "inputs_ns", "planning_ns", "resume_ns", "sampled"];
  return Object.entries(facts ?? {}).filter(([name]) => !elsewhere.includes(name)).map(([name, { unit, value }]) =>
    (unit === "ns" ? `${name.replace(/_ns$/, "")} ${duration(value)}` : `${name} ${count(value)}`));
}

const layerKey = (layer) => JSON.stringify([layer.name, layer.backend]);
const highest = (values) => values.reduce((most, value) => Math.max(most, value ?? 0), 0);
