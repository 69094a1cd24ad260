// Questions about the data that survey.py wrote.

const REFERENCE = "torch";
const STATES = ["pass", "failed", "stale", "unmeasured", "unsupported"];
const MODES = new Map([["forward", "forward"], ["both", "forward + backward"]]);
const TIMES = new Map([["cost", "GPU time + waiting"], ["wall", "wall time"], ["busy", "GPU time"]]);

async function loadData() {
  const packed = Uint8Array.from(atob(document.getElementById("data").textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** The reference first, then by name, so that legends keep their order. */
function byImpl(items) {
  const rank = ([impl]) => (impl === REFERENCE ? "" : impl);
  return [...grouped(items, (item) => item.impl)].sort((a, b) => rank(a).localeCompare(rank(b)));
}

const distinct = (items) => [...new Set(items)];
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const modeOf = (each) => (each.grad ? "both" : "forward");
const resultsOf = (cases) => cases.flatMap((each) => each.results);
const callLabel = (each) => [each.dtype, MODES.get(modeOf(each)), each.variant].filter(Boolean).join(" · ");

const sweepLabel = (each) => `${each.model} · ${callLabel(each)}`;

function filtered(op, view) {
  return op.cases[view.deviceIndex].filter(
    (each) => (!view.dtype || each.dtype === view.dtype) && (!view.grad || modeOf(each) === view.grad),
  );
}

function tally(results) {
  const counts = Object.fromEntries(STATES.map((state) => [state, 0]));
  for (const result of results) counts[result.state] += 1;
  return counts;
}

/** Each implementation's timing at a case: the first, so local before shipped. */
function timings(each) {
  return byImpl(each.results.filter((result) => result.wall)).map(([, [first]]) => first);
}

/** The fastest that dispatch admits, and how many times faster than the reference it is. */
function winner(each, time) {
  const timed = timings(each);
  const [best] = timed.filter((result) => !result.objection).sort((a, b) => a[time] - b[time]);
  const reference = timed.find((result) => result.impl === REFERENCE);
  return best && { impl: best.impl, speedUp: reference && reference[time] / best[time] };
}

/** Timed cases that differ only in length. Those with the most measured sizes come first. */
function sweepsOf(cases) {
  const groups = grouped(cases.filter((each) => each.timed), sweepLabel);
  const sweeps = [...groups].map(([label, members]) => ({
    label,
    cases: members.sort((a, b) => a.tokens - b.tokens),
    measured: members.filter((each) => timings(each).length).length,
  }));
  return sweeps.sort((a, b) => b.measured - a.measured);
}

function floorUs(each, rates) {
  return Math.max(each.bytes / rates.bytes_per_us, rates.flops_per_us ? (each.flops ?? 0) / rates.flops_per_us : 0);
}
