// Keeps a collector's page up to date, and says truly how fresh it is.

const RENEWAL_MS = 3000;
const PATIENCE_MS = 5000;
const GIVE_UP_MS = 60000;

const live = { shownAt: Date.now(), restartedAt: null, asking: null, timer: null };

function showStatus(text, kind) {
  byId("status").className = kind;
  say("status", `${text}.`, live.restartedAt && `The collector restarted at ${clock(live.restartedAt)}.`);
}

function showFreshness({ collector }) {
  if (collector.connected) showStatus(`Live, as of ${clock(live.shownAt)}`, "fresh");
  else showStatus("No process is connected", "idle");
}

const showSilence = () => showStatus(`The collector is not answering; as of ${clock(live.shownAt)}`, "stale");

/** Fetches the data of the chosen network now, and again after each pause. */
async function renew() {
  clearTimeout(live.timer);
  live.asking?.request.abort();
  const request = new AbortController();
  live.asking = { request, network: view.network };
  const timers = [setTimeout(showSilence, PATIENCE_MS), setTimeout(() => request.abort(), GIVE_UP_MS)];
  const name = page.data.networks.find((each) => printable(each.name) === view.network)?.name ?? view.network;
  const query = new URLSearchParams({ live: 1, network: name });
  const response = await fetch(`page.json?${query}`, { signal: request.signal }).catch(() => null);
  const data = response?.ok ? await response.json().catch(() => null) : null;
  timers.forEach(clearTimeout);
  if (live.asking.request !== request) return;
  live.timer = setTimeout(renewWhenSeen, RENEWAL_MS);
  if (!data) return showSilence();
  if (data.collector.started_unix_ms !== page.data.collector.started_unix_ms) {
    live.restartedAt = data.collector.started_unix_ms;
  }
  // A redraw would take a selection, such as of a trace id, from under the reader.
  if (!getSelection().isCollapsed && !byId("network").hidden) {
    return showStatus(`Paused while text is selected; as of ${clock(live.shownAt)}`, "idle");
  }
  live.shownAt = Date.now();
  load(data);
  showFreshness(data);
  render();
}

function renewWhenSeen() {
  if (document.hidden || dragging) live.timer = setTimeout(renewWhenSeen, RENEWAL_MS / 10);
  else renew();
}
