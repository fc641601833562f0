// Scatter plots with logarithmic axes.

function logScale(values, from, to) {
  const margin = Math.max(1.25, (maxOf(values) / minOf(values)) ** 0.06);
  const low = minOf(values) / margin;
  const high = maxOf(values) * margin;
  const decades = Math.log10(high / low);
  const pixels = Math.abs(to - from) / decades; // for one decade
  const steps =
    pixels > 260 ? [1, 1.5, 2, 3, 5, 7] : pixels > 120 ? [1, 2, 5] : pixels > 70 ? [1, 3] : [1];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; ++power) {
    ticks.push(...steps.map((step) => step * 10 ** power));
  }
  return {
    low,
    high,
    ticks: ticks.filter((tick) => tick >= low && tick <= high),
    at: (value) => from + ((to - from) * Math.log10(value / low)) / decades,
  };
}

function showTooltip(event, problem) {
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(
    html("b", {}, problem.name),
    html(
      "small",
      {},
      `${problem.op} at batch ${problem.batch}, ${percent(problem.density)} stored`,
    ),
    `${duration(problem.time)} with ${problem.best.family}`,
    problem.speedup ? `, ${ratio(problem.speedup)} dense` : "",
  );
  tooltip.hidden = false;
  const { clientWidth, clientHeight } = document.documentElement;
  tooltip.style.left = "0";
  tooltip.style.left = `${Math.min(event.clientX + 12, clientWidth - tooltip.offsetWidth - 8)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 12, clientHeight - tooltip.offsetHeight - 8)}px`;
}

// An axis has a `title`, the `key` of a problem's value, the `text` of a tick, and values that it
// must `include`. `guides` draws on the scales.
function scatter(box, problems, xAxis, yAxis, { guides, whenEmpty, onChoose }) {
  const shown = problems.filter((problem) => problem[xAxis.key] && problem[yAxis.key]);
  if (shown.length === 0) return box.replaceChildren(html("p", {}, whenEmpty));
  const [width, height] = [box.clientWidth, box.clientHeight];
  const [left, right, top, bottom] = [58, width - 18, 8, height - 38];
  const valuesOf = (axis) => [...shown.map((problem) => problem[axis.key]), ...axis.include];
  const x = logScale(valuesOf(xAxis), left, right);
  const y = logScale(valuesOf(yAxis), bottom, top);
  const label = (text, anchor, place) => svg("text", { "text-anchor": anchor, ...place }, text);
  const point = (problem) => {
    const [cx, cy] = [x.at(problem[xAxis.key]), y.at(problem[yAxis.key])];
    const r = shown.length > 300 ? 2.5 : shown.length > 20 ? 4 : 6;
    return Object.assign(svg("circle", { class: "point", style: problem.colour, cx, cy, r }), {
      onpointermove: (event) => showTooltip(event, problem),
      onpointerleave: () => (byId("tooltip").hidden = true),
      onclick: () => onChoose(problem),
    });
  };
  box.replaceChildren(
    svg(
      "svg",
      {
        viewBox: `0 0 ${width} ${height}`,
        role: "img",
        "aria-label": `${yAxis.title} by ${xAxis.title}`,
      },
      x.ticks
        .filter((tick) => tick <= (xAxis.limit ?? Infinity))
        .flatMap((tick) => [
          svg("path", { class: "grid", d: `M${x.at(tick)} ${top}V${bottom}` }),
          label(xAxis.text(tick), "middle", { x: x.at(tick), y: bottom + 15 }),
        ]),
      y.ticks.flatMap((tick) => [
        svg("path", { class: "grid", d: `M${left} ${y.at(tick)}H${right}` }),
        label(yAxis.text(tick), "end", { x: left - 6, y: y.at(tick) + 4 }),
      ]),
      label(xAxis.title, "middle", { x: (left + right) / 2, y: height - 4 }),
      label(yAxis.title, "middle", {
        transform: `translate(10 ${(top + bottom) / 2}) rotate(-90)`,
      }),
      shown.map(point),
      guides(x, y),
    ),
  );
}

// A line between two points in pixels, with its label above one end.
function guide([x1, y1], [x2, y2], text, { anchor, dashed = false }) {
  const angle = (Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI;
  const [origin, shift] = anchor === "start" ? [`${x1} ${y1}`, 14] : [`${x2} ${y2}`, -4];
  const place = { transform: `translate(${origin}) rotate(${angle})`, x: shift, y: -9 };
  return [
    svg("path", { class: dashed ? "guide seen" : "guide", d: `M${x1} ${y1}L${x2} ${y2}` }),
    svg("text", { class: "guide-label", "text-anchor": anchor, ...place }, text),
  ];
}

function drawSpeedups(problems, onChoose) {
  scatter(
    byId("speedups"),
    problems,
    { title: "Density", key: "density", text: percent, include: [1], limit: 1 },
    { title: "Speed-up", key: "speedup", text: (tick) => `${threeDigits(tick)}×`, include: [1, 2] },
    {
      guides: (x, y) =>
        guide([x.at(x.low), y.at(1)], [x.at(x.high), y.at(1)], "dense", { anchor: "start" }),
      whenEmpty: "Nothing here was measured against dense.",
      onChoose,
    },
  );
}

// A peak is the highest rate that was seen, unless the reader has entered the device's own.
function peakOf(input, seen, unit) {
  input.placeholder = seen ? threeDigits(seen.value) : "";
  const entered = input.valueAsNumber >= 1e-6 && input.valueAsNumber <= 1e9;
  if (!entered && !seen) return null;
  const value = entered ? input.valueAsNumber : seen.value;
  const text = `${threeDigits(value)} ${unit}`;
  const origin = entered
    ? "is what you entered"
    : `is the most that a winner here reached: ${seen.winner.family} in the ${seen.winner.layout} layout, ` +
      `on ${seen.problem.name} at batch ${seen.problem.batch}`;
  return {
    value,
    entered,
    label: `${entered ? "entered" : "best seen"}: ${text}`,
    source: `${text} ${origin}.`,
  };
}

// The peaks come from all of a platform's problems, whichever are shown.
function drawRoofline(problems, platform, onChoose) {
  const flop = peakOf(byId("peak-flop"), highestRate(platform, "flop", 1e6), "TFLOP/s");
  const bytes = peakOf(byId("peak-bytes"), highestRate(platform, "bytes", 1e3), "GB/s");
  const roofed = flop && bytes;
  const ridge = roofed && (1e3 * flop.value) / bytes.value;
  const guides = (x, y) => {
    const start = Math.max(x.low, (1e3 * y.low) / bytes.value);
    const foot = [x.at(start), y.at((start * bytes.value) / 1e3)];
    const corner = [x.at(ridge), y.at(flop.value)];
    return [
      ...guide(foot, corner, bytes.label, { anchor: "start", dashed: !bytes.entered }),
      ...guide(corner, [x.at(x.high), corner[1]], flop.label, {
        anchor: "end",
        dashed: !flop.entered,
      }),
    ];
  };
  const caption = roofed && [
    "Points count the stored blocks' products, and each operand's bytes once." +
      (platform[0].arch.startsWith("sm_") ? "" : " CPU kernels are timed with warm caches."),
    flop.source,
    bytes.source,
    !(flop.entered && bytes.entered) &&
      "A dashed roof is not the device's limit, which may be far higher. Enter that above.",
  ];
  const lines = (caption || []).filter(Boolean).map((text) => html("p", {}, text));
  byId("peaks").replaceChildren(...lines);
  scatter(
    byId("roofline"),
    roofed ? problems : [],
    {
      title: "FLOP per byte",
      key: "intensity",
      text: threeDigits,
      include: [ridge / 4, ridge * 4],
    },
    {
      title: "TFLOP/s",
      key: "tflops",
      text: threeDigits,
      include: [flop?.value / 4, flop?.value * 1.3],
    },
    { guides, whenEmpty: "Nothing here was measured.", onChoose },
  );
}
