// The first view: what runs each op of a kind of model, against stock PyTorch and Liger.

const RIVAL = "liger";
const ABSENCES = { failed: "fails its check", unsupported: "cannot take it" };

function comparison(op, each, chosen, impl, time) {
  const other = timings(each).find((result) => result.impl === impl);
  if (!other) {
    const offered = resultsOf(op.cases.flat()).some((result) => result.impl === impl);
    const state = each.results.find((result) => result.impl === impl)?.state;
    return element("small", offered ? (ABSENCES[state] ?? "not timed") : "not compared");
  }
  if (other === chosen) return element("small", "is what runs");
  const loops = impl === REFERENCE && op.loops && "a Python loop";
  const note = [duration(other[time]), loops, other.objection && "ruled out"].filter(Boolean).join(", ");
  return [chosen && element("strong.gain", factor(other[time] / chosen[time])), " ", element("small", note)];
}

function runsRow(row, data, view, linkTo) {
  const op = data.ops.find(({ name }) => name === row.op);
  const each = op.cases[view.deviceIndex][row.case];
  const href = linkTo({ op: op.name, sweep: each && sweepLabel(each), dtype: "", grad: "" });
  const part = [row.role, " ", element("a", { id: `runs-${op.name}`, href }, op.name)];
  if (!each) return [part, element("small", "not timed at this size"), "", "", ""];
  const chosen = timings(each).find((result) => result.impl === row.runs);
  return [
    [part, element("small.size", each.size)],
    implName(row.runs),
    chosen ? duration(chosen[view.time]) : element("small", "not timed"),
    ...[REFERENCE, RIVAL].map((impl) => comparison(op, each, chosen, impl, view.time)),
  ];
}

function runsCard(data, view, linkTo) {
  const model = data.models.find(({ name }) => name === view.model);
  if (!model) return null;
  const rows = model.rows[view.deviceIndex][data.steps.indexOf(view.step)];
  const choose = (id, label, values) =>
    element("label", `${label} `, settingSelect(element("select", { id }), asChoices(values), linkTo, view[id]));
  const time = TIMES.get(view.time);
  const headers = ["op", "runs", time, "speed-up over stock", "speed-up over Liger"];
  const figures = rows.some((row) => row.runs)
    ? table(headers, rows.map((row) => runsRow(row, data, view, linkTo)))
    : element("p.empty", `Nothing is timed at these sizes on ${view.device.name}. `, element("code", "popcorn fill"), " measures.");
  return card(
    "runs",
    "What runs, and how much faster",
    `The recorded time of one call of each op, in bf16, at ${model.sizes}. These are not a whole model's speed-ups: ` +
      "its linear layers stay as they are, and popcorn.patch reports which of these ops it puts in.",
    element("div.choices", choose("model", "Kind of model", data.models.map(({ name }) => name)), choose("step", "Step", data.steps)),
    figures,
    glossary(["runs", "stock", time, ...(figures.textContent.includes("ruled out") ? ["ruled out"] : [])]),
  );
}
