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
  const shown = children.filter((child) => child !== null && child !== false && child !== undefined);
  node.append(...shown.map((child) => (child instanceof Node ? child : printable(child))));
  return node;
}

function scaled(value, units) {
  if (!Number.isFinite(value)) return UNMEASURED;
  const [unit, size] = units.find(([, size]) => Math.abs(value) >= size * 0.9995) ?? units.at(-1);
  const figure = value / size;
  return `${Math.abs(figure) >= 99.95 || size === 1 ? figure.toFixed(0) : figure.toPrecision(3)} ${unit}`;
}

const duration = (ns) => scaled(ns, [["s", 1e9], ["ms", 1e6], ["µs", 1e3], ["ns", 1]]);
const prefixed = (value, unit) =>
  scaled(value, [[`T${unit}`, 1e12], [`G${unit}`, 1e9], [`M${unit}`, 1e6], [`k${unit}`, 1e3], [unit, 1]]);
const count = new Intl.NumberFormat("en", { maximumFractionDigits: 2 }).format;
const percent = (share) => (Number.isFinite(share) ? `${(share * 100).toFixed(1)}%` : UNMEASURED);
const clock = (unixMs) => new Date(unixMs).toLocaleTimeString("en-GB");
const moment = (unixMs) => new Date(unixMs).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });

/** For axes, where "2.00 ms" says no more than "2 ms". */
const trimmed = (text) => text.replace(/^0 .*/, "0").replace(/\.0+ /, " ").replace(/(\.\d*[1-9])0+ /, "$1 ");

const signed = (ns) => (ns > 0 ? "+" : "") + duration(ns).replace("-", "−");
const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

/** The change from one figure to another, as a percentage of the first, or if large as a factor. */
function growth(before, after) {
  if (!before || !after) return before ? "gone" : after ? "new" : UNMEASURED;
  if (after >= 3 * before) return `×${count(Number((after / before).toPrecision(3)))}`;
  return `${after < before ? "−" : "+"}${percent(Math.abs(after / before - 1))}`;
}

/** The end of a name, which is what tells it from its neighbours, in at most `length` characters. */
const tail = (name, length) => (name.length <= length ? name : `…${name.slice(name.length - length + 1)}`);

/** A name that may wrap after its separators. */
function breakable(name) {
  const pieces = printable(name).split(/(?<=[./_:])(?=[^./_:])/);
  return element("span", {}, ...pieces.flatMap((piece) => [piece, element("wbr", {})]).slice(0, -1));
}

/** Text in which `this` is a command or code. */
const withCode = (text) => text.split("`").map((piece, i) => (i % 2 ? element("code", {}, piece) : piece));

/** `key` finds the same button again after a redraw, to give it back the keyboard's focus. */
function button(key, onclick, properties, ...children) {
  const node = element("button", { type: "button", onclick, ...properties }, ...children);
  node.dataset.key = key;
  return node;
}

/** Fills a description list, leaving out the terms that have no value. */
function describe(list, facts) {
  list.replaceChildren(...facts.filter(([, value]) => value).map(([term, value]) =>
    element("div", {}, element("dt", {}, term), element("dd", {}, value))));
}

/** Fills a drop-down list with [value, caption] pairs. It is touched only if they have changed. */
function offer(id, options, value) {
  const select = byId(id);
  (select.closest("label") ?? select).hidden = options.length < 2;
  const wanted = options.map(([value, caption]) => [String(value), printable(caption)]);
  if (String(wanted) !== String([...select.options].map((option) => [option.value, option.textContent]))) {
    select.replaceChildren(...wanted.map(([value, caption]) => element("option", { value }, caption)));
  }
  if (select.value !== String(value)) select.value = value;
}

const say = (id, ...sentences) => (byId(id).textContent = printable(sentences.filter(Boolean).join(" ")));
const highest = (values) => values.reduce((most, value) => Math.max(most, value || 0), 0);
const sum = (values) => values.reduce((total, value) => total + (value || 0), 0);
