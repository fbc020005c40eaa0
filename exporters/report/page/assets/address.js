// The reader's choices. They live in the address after "#", so a link shares them and Back works.

const CHOICES = [
  "network", "phase", "shape", "range", "baseline", "measure", "by", "blocks", "zoom", "layer", "group",
  "inference", "size", "sort", "search", "hide",
];

/** Each choice as text; empty where the reader has made none. Names are held as `printable` gives them. */
const view = {};

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const name of CHOICES) view[name] = given.get(name) ?? "";
}

/** `replace` is for changes that Back should pass over, such as each letter of a search. */
function writeAddress(changes, replace) {
  for (const [name, value] of Object.entries(changes)) view[name] = String(value);
  const hash = `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;
  if (hash !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", hash);
}

function choose(changes, { replace = false } = {}) {
  writeAddress(changes, replace);
  render();
}

/** The changes that open another network, and forget all that was chosen in this one. */
function opening(network) {
  const kept = ["measure", "by", "blocks", "sort", "hide"];
  const forgotten = CHOICES.filter((name) => !kept.includes(name)).map((name) => [name, ""]);
  return { ...Object.fromEntries(forgotten), network: printable(network) };
}

/** "100-199" as [100, 199]: the numbers of a first and a last inference. Null for any other text. */
function parseRange(text) {
  const ends = /^(\d{1,15})-(\d{1,15})$/.exec(text)?.slice(1).map(Number);
  return ends?.sort((a, b) => a - b) ?? null;
}

const rangeText = ([first, last]) => `${Math.round(first)}-${Math.round(last)}`;
