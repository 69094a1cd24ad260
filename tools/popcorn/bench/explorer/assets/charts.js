// The time, memory and roofline charts.

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

function destroyCharts() {
  for (const chart of Object.values(Chart.instances)) chart.destroy();
}

/** Ticks at powers of ten, with 2 and 5 between them if the range is short. */
function decimalTicks({ min, max }) {
  const steps = max / min > 300 ? [1] : [1, 2, 5];
  const ticks = [];
  for (let power = Math.floor(Math.log10(min)); 10 ** power <= max; power += 1) {
    ticks.push(...steps.map((step) => step * 10 ** power));
  }
  return ticks.filter((value) => min <= value && value <= max);
}

function logAxis({ title, format, ticks, lowest }, values) {
  return {
    type: "logarithmic",
    min: lowest ?? least(values) / 1.5,
    max: most(values) * 1.5,
    title: { display: true, text: title, color: themed("--faint") },
    grid: { color: themed("--grid") },
    ticks: { callback: format, color: themed("--faint"), maxRotation: 0 },
    afterBuildTicks: (axis) => (axis.ticks = (ticks ?? decimalTicks(axis)).map((value) => ({ value }))),
  };
}

function plot(description, datasets, x, y) {
  const canvas = element("canvas", { role: "img", ariaLabel: description });
  const points = datasets.flatMap((dataset) => dataset.data);
  const tip = ({ dataset, raw }) => [`${dataset.label}: ${y.format(raw.y)}`, ...(raw.notes ?? [])];
  const options = {
    animation: false,
    maintainAspectRatio: false,
    interaction: { mode: "nearest", intersect: false },
    scales: { x: logAxis(x, points.map((point) => point.x)), y: logAxis(y, points.map((point) => point.y)) },
    plugins: {
      legend: { position: "bottom", labels: { usePointStyle: true, boxHeight: 7, color: themed("--text") } },
      tooltip: { callbacks: { title: ([item]) => item?.raw.title ?? "", label: tip } },
    },
  };
  // Chart.js sizes a canvas from its parent, which must be in the document by then.
  queueMicrotask(() => canvas.isConnected && new Chart(canvas, { type: "scatter", data: { datasets }, options }));
  return element("div.plot", canvas);
}

/** One dataset an implementation. A point that dispatch would not admit is a cross. */
function implDatasets(cases, pointOf, showLine) {
  const points = cases.flatMap((each) =>
    timings(each).map((result) => ({
      ...pointOf(each, result),
      impl: result.impl,
      title: `${each.size} · ${callLabel(each)}`,
      notes: [result.source, result.objection && "ruled out"].filter(Boolean),
      barred: Boolean(result.objection),
    })),
  );
  const drawable = points.filter((point) => point.x > 0 && point.y > 0);
  return byImpl(drawable).map(([impl, data]) => ({
    label: impl,
    data,
    showLine,
    borderWidth: 2,
    borderColor: colourOf(impl),
    backgroundColor: colourOf(impl),
    pointStyle: data.map((point) => (point.barred ? "crossRot" : "circle")),
    pointRadius: data.map((point) => (point.barred ? 5 : 2.5)),
  }));
}

function guide(label, data) {
  const style = { borderColor: themed("--text"), borderWidth: 1.25, borderDash: [5, 4], pointRadius: 0 };
  return { label, data, showLine: true, pointStyle: "line", ...style };
}

function tokenAxis(sweep) {
  return { title: "tokens", format: tokenCount, ticks: distinct(sweep.cases.map((each) => each.tokens)) };
}

function timeChart(sweep, view) {
  const datasets = implDatasets(sweep.cases, (each, result) => ({ x: each.tokens, y: result[view.time] }), true);
  if (!datasets.length) return element("p.empty", "Nothing is timed at these sizes.");
  const { rates } = view.device;
  const floors = sweep.cases.filter((each) => rates && each.bytes && each.tokens);
  const floor = floors.map((each) => ({ x: each.tokens, y: floorUs(each, rates), title: each.size }));
  const y = { title: TIMES.get(view.time), format: duration };
  const chart = [...datasets, ...(floor.length ? [guide("hardware limit", floor)] : [])];
  // The floor of a small case lies decades under any launch, and would flatten the lines.
  y.lowest = least(datasets.flatMap((dataset) => dataset.data.map((point) => point.y))) / 2;
  return plot("Time against size", chart, tokenAxis(sweep), y);
}

function memoryChart(sweep) {
  const datasets = implDatasets(sweep.cases, (each, result) => ({ x: each.tokens, y: result.peak }), true);
  if (!datasets.length) return element("p.empty", "No memory use is recorded at these sizes.");
  return plot("Peak memory against size", datasets, tokenAxis(sweep), { title: "peak memory", format: bytes });
}

function rooflineCard(cases, { rates }) {
  const known = cases.filter((each) => each.bytes && timings(each).length);
  if (!known.length || !rates) return card("roofline", "Roofline", "", element("p.empty", "Nothing to place on it."));
  const { bytes_per_us: bandwidth, flops_per_us: peak } = rates;
  if (peak && known.some((each) => each.flops)) {
    const datasets = implDatasets(known, (each, { busy }) => ({ x: each.flops / each.bytes, y: each.flops / busy }));
    const intensities = [...known.filter((each) => each.flops).map((each) => each.flops / each.bytes), peak / bandwidth];
    const corners = [least(intensities) / 1.5, peak / bandwidth, most(intensities) * 1.5];
    const roof = guide("roof", corners.map((x) => ({ x, y: Math.min(peak, x * bandwidth) })));
    const axes = [{ title: "FLOPs a byte", format: digits }, { title: "achieved rate", format: flopRate }];
    const caption = `The roof is ${byteRate(bandwidth)} and ${flopRate(peak)}: ${rates.source}.`;
    return card("roofline", "Roofline", caption, plot("Roofline", [...datasets, roof], ...axes));
  }
  const datasets = implDatasets(known, (each, { busy }) => ({ x: each.bytes, y: each.bytes / busy }));
  const sizes = known.map((each) => each.bytes);
  const roof = guide("roof", [least(sizes) / 1.5, most(sizes) * 1.5].map((x) => ({ x, y: bandwidth })));
  const axes = [{ title: "bytes that must move", format: bytes }, { title: "achieved rate", format: byteRate }];
  const why = known.every((each) => each.flops === 0) ? "It has no matrix product" : "Its FLOPs are not counted";
  const caption = `${why}, so the roof is memory's, ${byteRate(bandwidth)}: ${rates.source}.`;
  return card("roofline", "Roofline", caption, plot("Roofline", [...datasets, roof], ...axes));
}
