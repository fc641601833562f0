// What is worked out from the data. A figure that is not known is null.

const minOf = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const maxOf = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const quotient = (a, b) => (a > 0 && b > 0 ? a / b : null);

function withFigures(problem, masks) {
  const [best] = problem.winners;
  const mask = masks[problem.mask_hash];
  const times = problem.times_us;
  const median = (times[(times.length - 1) >> 1] + times[times.length >> 1]) / 2;
  const name = problem.names[0] || `mask ${problem.mask_hash.slice(0, 8)}`;
  const { dtype, tf32, objective } = problem.parameters;
  return {
    ...problem,
    ...mask,
    name,
    best,
    // Only the times of one type and objective on one device can be added up, or share a roof.
    platform: [problem.device_text, dtype, tf32 && "tf32", objective && `least ${objective}`]
      .filter(Boolean)
      .join(" · "),
    time: best.time_us,
    speedup: quotient(problem.dense_us, best.time_us),
    median: median || null,
    spread: quotient(median, times[0]),
    intensity: quotient(problem.work?.flop, problem.work?.bytes),
    tflops: quotient(problem.work?.flop, 1e6 * best.time_us),
    gbytes: quotient(problem.work?.bytes, 1e3 * best.time_us),
  };
}

// A problem counts once for each layer that it serves.
const layersOf = (problem) => Math.max(1, problem.names.length);

function totalsOf(problems) {
  const sum = (among, valueOf) =>
    among.reduce((all, each) => all + layersOf(each) * valueOf(each), 0);
  const compared = problems.filter((problem) => problem.speedup);
  const timed = compared.length > 0 ? compared : problems.filter((problem) => problem.time);
  const time = sum(timed, (problem) => problem.time);
  const dense = sum(compared, (problem) => problem.dense_us);
  return {
    layers: sum(problems, () => 1),
    counted: sum(timed, () => 1),
    time,
    dense,
    speedup: quotient(dense, time),
    joules: sum(timed, (problem) => problem.best.joules ?? 0),
    denseJoules: sum(compared, (problem) => problem.best.dense_joules ?? 0),
  };
}

// The highest rate of any winner, and whose it is. A dense one does the whole matrix's work.
function highestRate(problems, quantity, perMicrosecond) {
  let highest = null;
  for (const problem of problems) {
    for (const winner of problem.winners) {
      const work = winner.layout === "dense" ? problem.dense_work : problem.work;
      const value = quotient(work?.[quantity], perMicrosecond * winner.time_us);
      if (value > (highest?.value ?? 0)) highest = { value, problem, winner };
    }
  }
  return highest;
}
