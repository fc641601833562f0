// The table of layers, and the details that open below a row.

function picture(problem, size) {
  if (!problem.picture) return html("small", { class: "warning" }, "damaged");
  const scale = size / Math.max(problem.rows, problem.cols);
  const side = (elements) => Math.max(4, Math.round(elements * scale));
  const alt = `The ${problem.mask_count > 1 ? "first mask" : "mask"} of ${problem.name}`;
  return html("img", {
    src: problem.picture,
    alt,
    width: side(problem.cols),
    height: side(problem.rows),
  });
}

function nameCell(problem) {
  const others = problem.names.length - 1;
  const about = [
    others > 0 && `and ${others} more`,
    problem.mask_count > 1 && `${problem.mask_count} masks`,
    problem.op !== "linear" && problem.op,
    settings(problem.parameters, ["dtype", "tf32", "objective"]),
  ];
  return [
    html("button", { "aria-expanded": false }, problem.name),
    html("small", {}, about.filter(Boolean).join(" · ")),
  ];
}

function timeCell(problem) {
  const remarks = [!problem.time && "unmeasured", problem.best.stale && "stale"].filter(Boolean);
  return [duration(problem.time), html("small", { class: "warning" }, remarks.join(", "))];
}

// The mark is at 1, the speed of dense.
function speedupCell(problem, longest) {
  const share = (value) => `${(100 * value) / longest}%`;
  const parts = problem.speedup && [
    html("i", { style: `width: ${share(problem.speedup)}` }),
    html("b", { style: `left: ${share(1)}` }),
  ];
  return [html("b", {}, ratio(problem.speedup)), html("span", { class: "bar" }, parts)];
}

// A tick for each trial, from the fastest to 16 times its time, where all slower ones gather.
function trialsCell(problem) {
  const times = problem.times_us;
  if (!problem.spread) return [NONE];
  const [width, doublings] = [160, 4];
  const at = (us) => Math.round(width * Math.min(1, Math.log2(us / times[0]) / doublings)) + 0.5;
  const ticks = (places, top, height) =>
    [...new Set(places)].map((x) => `M${x} ${top}v${height}`).join("");
  const marks = Array.from({ length: doublings + 1 }, (_, i) => at(times[0] * 2 ** i));
  const range = `Trials took ${duration(times[0])} to ${duration(times.at(-1))}`;
  return [
    svg(
      "svg",
      { class: "strip", width, height: 18, role: "img" },
      svg("title", {}, range),
      svg("path", { class: "axis", d: `M0 11.5h${width}${ticks(marks, 4, 14)}` }),
      svg("path", { class: "trials", d: ticks(times.map(at), 6, 11) }),
      svg("path", { class: "median", d: `M${at(problem.median)} 5l-3-5h6z` }),
    ),
    html("small", {}, `${counted(times.length, "trial")}, median ${ratio(problem.spread)}`),
  ];
}

function energyCell({ best }) {
  const dense = best.dense_joules && `dense ${consumption(best.dense_joules, best.dense_watts)}`;
  return [consumption(best.joules, best.watts), html("small", {}, dense)];
}

function details(problem, columns) {
  const list = (title, pairs) =>
    pairs.length > 0 &&
    html(
      "div",
      {},
      html("h3", {}, title),
      html(
        "dl",
        {},
        pairs.flatMap(([term, ...text]) => [html("dt", {}, term), html("dd", {}, text)]),
      ),
    );
  const winner = (each) => [
    `${each.layout}: ${duration(each.time_us)}` +
      (each.joules ? `, ${consumption(each.joules, each.watts)}` : ""),
    `${each.family} `,
    html("code", { class: "quiet" }, settings(each.config, ["family", "layout"])),
  ];
  const facts = [
    ["Names", problem.names.join(", ")],
    ["Mask", html("code", {}, problem.mask_hash), `, ${counted(problem.blocks, "block")}`],
    [
      "Rates",
      problem.tflops &&
        `${threeDigits(problem.tflops)} TFLOP/s and ${threeDigits(problem.gbytes)} GB/s`,
    ],
    [
      "Tuned",
      `${problem.best.tuned_at} at ${problem.best.effort} effort, with ${problem.best.compiler}`,
    ],
    ["Every trial", html("code", {}, `maskforge db show ${problem.id}`)],
    ["Not shown", problem.trouble],
  ];
  const lists = [
    list(
      "Layer",
      facts.filter(([, text]) => text),
    ),
    list("The winner of each layout", problem.winners.map(winner)),
    list(
      "Rejected trials",
      Object.entries(problem.rejected).map(([status, count]) => [status, whole(count)]),
    ),
  ];
  const content = html("div", {}, picture(problem, 256), html("section", {}, lists));
  return html("tr", { class: "details" }, html("td", { colspan: columns }, content));
}

// A column sorts by its `value`. An optional one is left out if no problem has that.
const COLUMNS = [
  { title: "Mask", value: (p) => p.mask_hash, cell: (p) => [picture(p, 52)] },
  { title: "Layer", kind: "name", value: (p) => p.name, cell: nameCell },
  {
    title: "Shape",
    value: (p) => p.rows * p.cols,
    cell: (p) => [`${p.rows}×${p.cols}`, html("small", {}, `blocks of ${p.block.join("×")}`)],
  },
  {
    title: "Density",
    kind: "number",
    value: (p) => p.density,
    cell: (p) => [p.picture ? percent(p.density) : NONE],
  },
  { title: "Batch", kind: "number", value: (p) => p.batch, cell: (p) => [String(p.batch)] },
  {
    title: "Kernel",
    value: (p) => p.best.family,
    cell: (p) => [p.best.family, html("small", {}, p.best.layout)],
  },
  { title: "Time", kind: "number", value: (p) => p.time, cell: timeCell },
  { title: "Dense", kind: "number", value: (p) => p.dense_us, cell: (p) => [duration(p.dense_us)] },
  {
    title: "Speed-up",
    kind: "number speedup",
    descending: true,
    value: (p) => p.speedup,
    cell: speedupCell,
  },
  {
    title: "Energy",
    kind: "number",
    optional: true,
    value: (p) => p.best.joules,
    cell: energyCell,
  },
  {
    title: "Trials, 1× to 16× the best",
    descending: true,
    value: (p) => p.spread,
    cell: trialsCell,
  },
];

// Rows are made some at a time, as the reader nears the end, so that sorting stays quick.
const ROWS_AT_A_TIME = 100;

class LayerTable {
  #table;
  #more;
  #drawn = 0;
  #rows = new Map(); // each problem's row, and its details while they are open
  #shown = [];
  #longestBar;
  #columns;
  #column;
  #descending;
  #compareText = new Intl.Collator("en", { numeric: true }).compare;

  constructor(table, more, problems) {
    this.#table = table;
    this.#more = more;
    more.onclick = window.onbeforeprint = () => this.#drawUpTo(Infinity);
    const nearing = (changes) =>
      changes.at(-1).isIntersecting && this.#drawUpTo(this.#drawn + ROWS_AT_A_TIME);
    new IntersectionObserver(nearing, { rootMargin: "1000px" }).observe(more);
    this.#longestBar = maxOf([2, ...problems.map((problem) => problem.speedup)]);
    this.#columns = COLUMNS.filter((column) => !column.optional || problems.some(column.value));
    for (const column of this.#columns) {
      const button = html("button", {}, column.title);
      button.onclick = () => this.#sortBy(column);
      table.tHead.rows[0].append(html("th", { scope: "col", class: column.kind ?? "" }, button));
    }
    this.#sortBy(COLUMNS[1]);
  }

  show(problems) {
    this.#shown = problems.toSorted((a, b) => this.#compare(a, b));
    this.#table.tBodies[0].replaceChildren();
    this.#drawn = 0;
    this.#drawUpTo(ROWS_AT_A_TIME);
  }

  reveal(problem) {
    this.#drawUpTo(this.#shown.indexOf(problem) + ROWS_AT_A_TIME);
    const rows = this.#rowsOf(problem);
    if (rows.length === 1) this.#toggle(problem);
    rows[0].querySelector("button").focus({ preventScroll: true });
    rows[0].scrollIntoView();
  }

  #drawUpTo(count) {
    for (const problem of this.#shown.slice(this.#drawn, count)) {
      this.#table.tBodies[0].append(...this.#rowsOf(problem));
      ++this.#drawn;
    }
    this.#more.hidden = this.#drawn === this.#shown.length;
    this.#more.textContent = `Show all ${counted(this.#shown.length, "row")}`;
  }

  #sortBy(column) {
    this.#descending = column === this.#column ? !this.#descending : Boolean(column.descending);
    this.#column = column;
    for (const header of this.#table.tHead.rows[0].cells) {
      const order = this.#descending ? "descending" : "ascending";
      header.ariaSort = this.#columns[header.cellIndex] === column ? order : null;
    }
    this.show(this.#shown);
  }

  // What is not known comes last in either direction.
  #compare(a, b) {
    const [x, y] = [this.#column.value(a) ?? null, this.#column.value(b) ?? null];
    if ((x === null) !== (y === null)) return x === null ? 1 : -1;
    const order = typeof x === "string" ? this.#compareText(x, y) : x - y;
    return (
      (this.#descending ? -order : order) ||
      this.#compareText(a.name, b.name) ||
      a.batch - b.batch ||
      a.id - b.id
    );
  }

  #rowsOf(problem) {
    if (!this.#rows.has(problem)) {
      const cells = this.#columns.map(({ kind = "", cell }) =>
        html("td", { class: kind }, cell(problem, this.#longestBar)),
      );
      const row = html("tr", { class: "row", style: problem.colour }, cells);
      row.onclick = () => this.#toggle(problem);
      this.#rows.set(problem, [row]);
    }
    return this.#rows.get(problem);
  }

  #toggle(problem) {
    const rows = this.#rowsOf(problem);
    if (rows.length > 1) {
      rows.pop().remove();
    } else {
      rows.push(details(problem, this.#columns.length));
      rows[0].after(rows[1]);
    }
    rows[0].querySelector("button").ariaExpanded = rows.length > 1;
  }
}
