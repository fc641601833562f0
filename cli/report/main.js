// Reads the data, and keeps the page in step with its controls.

const SERIES = 6; // the colours of page.css

const data = JSON.parse(byId("data").textContent);
const problems = data.problems.map((problem) => withFigures(problem, data.masks));
const platforms = Map.groupBy(problems, (problem) => problem.platform);
const table = new LayerTable(document.querySelector("table"), byId("more"), problems);

const platform = () => platforms.get(byId("device").value);
const seriesOf = (problem) =>
  `Batch ${problem.batch}${problem.op === "linear" ? "" : `, ${problem.op}`}`;
const inSeries = (some) =>
  Map.groupBy(
    some.toSorted((a, b) => a.batch - b.batch || a.op.localeCompare(b.op)),
    seriesOf,
  );

function chosen() {
  const batch = Number(byId("batch").value);
  const wanted = byId("find").value.trim().toLowerCase();
  const matches = (problem) =>
    problem.mask_hash.startsWith(wanted) ||
    [...problem.names, problem.op, problem.best.family].some((text) =>
      text.toLowerCase().includes(wanted),
    );
  return platform().filter((problem) => (!batch || problem.batch === batch) && matches(problem));
}

function totalCard([title, some]) {
  const totals = totalsOf(some);
  const [figure, meaning] = totals.speedup
    ? [ratio(totals.speedup), "as fast as dense"]
    : [duration(totals.time), totals.time ? "with no dense rival" : "not measured"];
  const part =
    totals.counted > 0 && totals.counted < totals.layers ? `${whole(totals.counted)} of ` : "";
  const times = totals.speedup
    ? `: ${duration(totals.time)} against ${duration(totals.dense)}`
    : "";
  const rival = totals.denseJoules ? ` against ${energy(totals.denseJoules)}` : "";
  const joules = totals.joules ? `; ${energy(totals.joules)}${rival}` : "";
  return html(
    "div",
    { class: "total" },
    html("p", {}, swatch(some[0].colour), title),
    html("p", { class: "quiet" }, html("strong", {}, figure), meaning),
    html("small", {}, part, counted(totals.layers, "layer"), times, joules),
  );
}

function notice(shown) {
  if (shown.length === 0) return "No layer matches.";
  const share = (test) => `${whole(shown.filter(test).length)} of ${counted(shown.length, "row")}`;
  const remarks = [
    [(problem) => problem.best.stale, "Stale (“maskforge tune --stale” renews them)"],
    [(problem) => !problem.time, "Best guesses that were never measured"],
    [(problem) => problem.trouble, "Damaged, or of an unknown operation"],
  ];
  return remarks
    .filter(([test]) => shown.some(test))
    .map(([test, text]) => `${text}: ${share(test)}.`)
    .join(" ");
}

// The roofline comes first, since its caption decides how high both plots are.
function drawCharts() {
  const reveal = (problem) => table.reveal(problem);
  drawRoofline(chosen(), platform(), reveal);
  drawSpeedups(chosen(), reveal);
}

function draw() {
  const shown = chosen();
  byId("totals").replaceChildren(...[...inSeries(shown)].map(totalCard));
  byId("notice").textContent = notice(shown);
  drawCharts();
  table.show(shown);
}

function offer(select, options) {
  select.replaceChildren(...options);
  select.parentElement.hidden = options.length < 2;
}

function choosePlatform() {
  const batches = [...new Set(platform().map((problem) => problem.batch))].sort((a, b) => a - b);
  const options = batches.map((batch) => new Option(batch));
  offer(byId("batch"), batches.length > 1 ? [new Option("All", ""), ...options] : options);
  [...inSeries(platform()).values()].forEach((series, index) => {
    for (const problem of series) problem.colour = `--series: var(--series-${index % SERIES})`;
  });
  byId("subtitle").textContent = byId("device").value;
  byId("peak-flop").value = byId("peak-bytes").value = "";
  draw();
}

byId("title").textContent = data.database;
document.title = `${data.database} · maskforge report`;
byId("footer").textContent =
  `Made by maskforge ${data.version}. Totals add up the layers' times, each measured with its weights out of the caches.`;

const measured = (name) => platforms.get(name).filter((problem) => problem.time).length;
const names = [...platforms.keys()].sort((a, b) => measured(b) - measured(a));
offer(
  byId("device"),
  names.map((name) => new Option(name, name)),
);
byId("device").onchange = choosePlatform;
byId("batch").onchange = byId("find").oninput = draw;
byId("peak-flop").oninput = byId("peak-bytes").oninput = window.onresize = drawCharts;
choosePlatform();
