"use strict";
// Text from a run reaches the page only as text nodes, or escaped for Plotly's labels.

const { runs, refresh } = JSON.parse(document.getElementById("data").textContent);
const several = runs.length > 1;
const COLOURS = ["#3b6fe0", "#e8833a", "#2aa876", "#b05cc6", "#d9485f", "#2ba3b8", "#8c8f2b"];
const TITLES = {
  loss: "Loss",
  accuracy: "Accuracy",
  kl: "KL from the reference",
  teacher_kl: "KL from the teacher",
  entropy: "Entropy",
  "response_length/mean": "Response length, in tokens",
  "response_length/at_limit": "Share cut off at the limit",
  repetition: "Repetition",
  groups_without_signal: "Share of groups without signal",
  "logprob_gap/mean": "Gap between sampler and trainer",
  grad_norm: "Gradient norm",
  clip_fraction: "Share of tokens clipped",
};
const PAGE = 12;
const MOST_RESPONSES = 24;

const byId = (id) => document.getElementById(id);
const colour = (index) => COLOURS[index % COLOURS.length];
const number = (value) => String(Number(value.toPrecision(3)));
const signed = (value) => (value > 0 ? "+" : "") + number(value);
const escaped = (text) => text.replace(/[&<>%]/g, (c) => `&#${c.charCodeAt(0)};`);
const named = (run, text) => (several ? `${run.name}: ${text}` : text);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function showVerdict(run) {
  const { tone, title, detail, figures } = run.verdict;
  const facts = [run.name, run.about, `${run.steps} steps in ${duration(run.seconds)}`];
  if (run.best) facts.push(`best checkpoint: step ${run.best}`);
  if (refresh) facts.push("live");
  const words = [element("p", "quiet", facts.join(" · ")), element("h1", "", title), element("p", "", detail)];
  const card = element("div", `card verdict ${tone}`, element("div", "", ...words));
  const headings = ["held out", "before", "after", "change, at 95%"].map((text) => element("th", "", text));
  const rows = figures.map(({ name, before, after, interval, direction }) => {
    const change = interval ? interval.map(signed).join(" to ") : signed(after - before);
    const cells = [name, number(before), number(after)].map((text) => element("td", "", text));
    return element("tr", "", ...cells, element("td", { 1: "good", "-1": "bad" }[direction] ?? "", change));
  });
  if (rows.length) card.append(element("table", "", element("tr", "", ...headings), ...rows));
  byId("verdicts").append(card);
}

function responseCard(transcript, label) {
  const scores = Object.entries(transcript.scores).map(([name, value]) => `${name} ${Number(value.toFixed(3))}`);
  return element("div", "", element("div", "quiet", [label, ...scores].join(" · ")), element("div", "text", transcript.response));
}

function showAlert(run, alert) {
  const examples = alert.examples.map((transcript) => responseCard(transcript, transcript.prompt.slice(0, 200)));
  const card = element(
    "div",
    `card alert ${alert.kind.endsWith("_hacking") ? "bad" : "warning"}`,
    element("h3", "", named(run, `${alert.kind.replaceAll("_", " ")}, at step ${alert.step}`)),
    element("p", "", alert.message),
    element("p", "quiet", `What to try: ${alert.advice}`),
  );
  if (examples.length) {
    card.append(element("details", "", element("summary", "", "Examples"), element("div", "responses", ...examples)));
  }
  byId("alerts").append(card);
}

// A chart is drawn when it comes into view.
const pending = new Map();
const observer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    observer.unobserve(target);
    Plotly.newPlot(target, ...pending.get(target), { displayModeBar: false, responsive: true });
  }
});

function chart(parent, title, traces, { wide = false, marked = true, ...more } = {}) {
  const plot = element("div", "plot");
  parent.append(element("div", wide ? "card wide" : "card", element("h3", "", title), plot));
  const axis = { gridcolor: "#8883", zeroline: false, automargin: true, exponentformat: "e" };
  const shapes = runs.flatMap((run) => (marked ? run.alerts : []).map(({ step }) => (
    { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: "#d9485f88", width: 1, dash: "dot" } }
  )));
  const layout = {
    margin: { l: 10, r: 10, t: 10, b: 10 },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    font: { family: "system-ui, sans-serif", size: 11, color: "#7d8696" },
    hoverlabel: { bgcolor: getComputedStyle(document.body).backgroundColor },
    hovermode: "x unified",
    showlegend: traces.length > 1,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { ...axis, showgrid: false, title: { text: "step", standoff: 4 } },
    yaxis: axis,
    shapes,
    ...more,
  };
  pending.set(plot, [traces, layout]);
  observer.observe(plot);
}

function line(curve, name, ink, more = {}) {
  const trace = { x: curve.x, y: curve.y, name: escaped(name), line: { color: ink, width: 2 } };
  if (!curve.low) return { ...trace, mode: curve.x.length > 1 ? "lines" : "markers", ...more };
  const away = (bounds) => bounds.map((bound, i) => (bound === null ? 0 : Math.abs(bound - curve.y[i])));
  const error_y = { array: away(curve.high), arrayminus: away(curve.low), color: `${ink}77`, width: 0, thickness: 1.5 };
  return { ...trace, mode: "lines+markers", marker: { size: 5 }, error_y, ...more };
}

function showCurves() {
  const each = (pick) => runs.flatMap((run, index) => pick(run, colour(index)) || []);
  const watched = [...new Set(runs.flatMap((run) => Object.keys(run.heldOut)))].filter(
    (name) => !["reward", "loss", "accuracy"].includes(name),
  );
  const withHeldOut = (key, name) => each((run, ink) => [
    run.curves[key] && line(run.curves[key], named(run, "training"), ink, { opacity: run.heldOut[name] ? 0.45 : 1 }),
    run.heldOut[name] && line(run.heldOut[name], named(run, "held out"), ink),
  ].filter(Boolean));
  const quality = (name, more) => each((run, ink) => {
    const curve = Object.hasOwn(run.heldOut, name) && run.heldOut[name];
    const style = { color: several ? ink : colour(1), width: 2, dash: several && more ? "dash" : "solid" };
    return curve && line(curve, named(run, name), style.color, { line: style, ...more });
  });
  const rewards = withHeldOut("reward/mean", "reward");
  const first = rewards.length ? watched.shift() : undefined;
  if (first !== undefined) {
    const yaxis2 = { overlaying: "y", side: "right", showgrid: false, zeroline: false, automargin: true, tickmode: "auto" };
    const traces = [...rewards, ...quality(first, { yaxis: "y2" })];
    chart(byId("curves"), `Reward, against held-out ${first} on the right`, traces, { wide: true, yaxis2 });
  } else if (rewards.length) {
    chart(byId("curves"), "Reward", rewards, { wide: true });
  }
  for (const name of watched) chart(byId("curves"), `Held-out ${name}`, quality(name));
  for (const [key, title] of Object.entries(TITLES)) {
    // A policy loss says nothing about progress.
    if (key === "loss" && rewards.length) continue;
    const traces = withHeldOut(key, key);
    if (traces.length) chart(byId("curves"), title, traces, { wide: key === "loss" });
  }
}

function showTime(run) {
  const traces = Object.entries(run.time).map(([name, { x, y }], index) => (
    { x, y, name, stackgroup: "time", line: { width: 0 }, fillcolor: `${colour(index)}cc` }
  ));
  chart(byId("time"), named(run, "Seconds in each step"), traces, { wide: true, marked: false });
  const meters = Object.entries(run.idle).map(([role, share]) => {
    const meter = Object.assign(element("meter", ""), { value: share });
    return element("div", "meter", element("span", "", role), meter, `${Math.round(100 * share)}%`);
  });
  if (!meters.length) meters.push(element("p", "quiet", "Not measured yet."));
  byId("time").append(element("div", "card", element("h3", "", "Idle, as a share of the run"), ...meters));
}

const transcripts = runs.flatMap((run) => run.transcripts.map((transcript) => ({ ...transcript, run })));
let shown = PAGE;

function showTranscripts() {
  const wanted = byId("search").value.toLowerCase();
  const prompts = new Map();
  for (const transcript of transcripts.filter(({ source }) => source === byId("source").value)) {
    if (!prompts.has(transcript.prompt)) prompts.set(transcript.prompt, []);
    prompts.get(transcript.prompt).push(transcript);
  }
  const matches = (text) => text.toLowerCase().includes(wanted);
  const found = [...prompts]
    .map(([prompt, all]) => [prompt, matches(prompt) ? all : all.filter((transcript) => matches(transcript.response))])
    .filter(([, responses]) => responses.length);
  byId("transcripts").replaceChildren(...found.slice(0, shown).map(([prompt, all]) => {
    const stride = Math.ceil(all.length / MOST_RESPONSES);
    const some = all.sort((a, b) => a.step - b.step).filter((_, i) => i % stride === 0 || i === all.length - 1);
    const cards = some.map((transcript) => responseCard(transcript, named(transcript.run, `step ${transcript.step}`)));
    return element("div", "card", element("div", "text prompt", prompt), element("div", "responses", ...cards));
  }));
  byId("count").textContent = `${found.length} of the ${prompts.size} prompts on this page`;
  byId("more").hidden = found.length <= shown;
}

function follow() {
  // The reader's position is kept in the address, which a reload leaves alone.
  const position = { search: byId("search").value, source: byId("source").value, shown, top: scrollY };
  history.replaceState(null, "", `#${new URLSearchParams(position)}`);
  const busy = document.activeElement === byId("search") || !getSelection().isCollapsed;
  if (busy) setTimeout(follow, 1000 * refresh);
  else location.reload();
}

document.title = `${runs.map((run) => run.name).join(", ")} · Quartet`;
runs.forEach(showVerdict);
for (const run of runs) for (const alert of run.alerts) showAlert(run, alert);
if (runs.every((run) => !run.alerts.length)) byId("alerts").append(element("p", "quiet", "None."));
showCurves();
runs.forEach(showTime);

const position = new URLSearchParams(location.hash.slice(1));
const sources = [...new Set(transcripts.map((transcript) => transcript.source))];
byId("source").append(...sources.map((source) => new Option(source, source, false, source === position.get("source"))));
byId("search").value = position.get("search") ?? "";
shown = Number(position.get("shown")) || PAGE;
for (const id of ["search", "source"]) byId(id).addEventListener("input", showTranscripts);
byId("more").addEventListener("click", () => {
  shown += PAGE;
  showTranscripts();
});
showTranscripts();
if (position.has("top")) scrollTo(0, Number(position.get("top")));
if (refresh) setTimeout(follow, 1000 * refresh);
