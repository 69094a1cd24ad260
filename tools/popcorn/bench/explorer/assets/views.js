// The list of ops, the overview, and one op's page.

const hasRecords = (cases) => cases.some((each) => each.results.some((result) => result.source));

function matching(ops, query) {
  const words = query.toLowerCase().split(/\s+/);
  return ops.filter((op) => words.every((word) => op.keywords.includes(word)));
}

function opList(ops, view, linkTo) {
  const items = ops.map((op) => {
    const cases = filtered(op, view);
    const counts = tally(resultsOf(cases));
    const marks = ["failed", "stale"].filter((state) => counts[state]).map((s) => badge(s, `${counts[s]} ${s}`));
    const link = { href: linkTo({ op: op.name, sweep: "" }), ariaCurrent: op === view.op ? "page" : "false" };
    const note = hasRecords(cases) ? marks : element("small", "unmeasured");
    return element("li", element("a", link, element("span.name", op.name), note));
  });
  return items.length ? items : [element("li.empty", "No op matches.")];
}

function overviewRow(op, view, linkTo) {
  const cases = filtered(op, view);
  const counts = tally(resultsOf(cases));
  const wins = grouped(cases.map((each) => winner(each, view.time)).filter(Boolean), (won) => won.impl);
  const winners = [...wins].sort((a, b) => b[1].length - a[1].length);
  return [
    element("a", { href: linkTo({ op: op.name }) }, op.name),
    op.family,
    stateBar(counts),
    element("div.badges", badges(counts)),
    element("div.badges", winners.map(([impl, won]) => element("span.wins", implName(impl), ` ${won.length}`))),
  ];
}

function overview(data, ops, view, linkTo) {
  const byRecords = grouped(ops, (op) => hasRecords(filtered(op, view)));
  const [measured, unmeasured] = [byRecords.get(true) ?? [], byRecords.get(false) ?? []];
  const headers = ["op", "family", "cases", "", "sizes won"];
  const families = [...grouped(unmeasured, (op) => op.family)].map(([family, members]) => [
    family,
    element("div.links", members.map((op) => element("a", { href: linkTo({ op: op.name }) }, op.name))),
  ]);
  return [
    element("h1", view.device.name),
    element("p.lead", `${measured.length} of ${counted(ops.length, "op")} with records here. Popcorn ${data.version}.`),
    view.missingOp && element("p.notice", `This page has no op named ${view.missingOp}.`),
    data.warnings.map((warning) => element("p.notice", warning)),
    measured.length > 0 && card("with-records", "With records", "", table(headers, measured.map((op) => overviewRow(op, view, linkTo)))),
    unmeasured.length > 0 && card("without-records", "Unmeasured", "No record on this device under these filters.", table(["family", "ops"], families)),
  ];
}

function figuresTable(sweep, view) {
  const rows = sweep.cases.flatMap((each) =>
    timings(each).map((result) => [
      each.size,
      implName(result.impl),
      ...[...TIMES.keys()].map((time) => duration(result[time])),
      each.bytes && view.device.rates ? duration(floorUs(each, view.device.rates)) : "",
      ...[result.peak, result.held].map((count) => (count === null ? "" : bytes(count))),
      result.objection ? `not admitted: ${result.objection}` : result.source,
    ]),
  );
  return table(["size", "implementation", ...TIMES.values(), "floor", "peak", "held", "record"], rows);
}

function sweepCard(sweeps, sweep, view, linkTo) {
  const choices = sweeps.map(({ label }) => [label, label]);
  const select = fillSelect(element("select", { id: "sweep", ariaLabel: "Sizes to chart" }), choices, sweep.label);
  select.onchange = () => (location.hash = linkTo({ sweep: select.value }));
  const charts = element("div.pair", element("div.time", timeChart(sweep, view)), element("div.memory", memoryChart(sweep)));
  const barred = resultsOf(sweep.cases).some((result) => result.objection);
  const caption = barred && "A cross passed and was timed, but dispatch does not admit it: the figures say why.";
  return card("sizes", ["Time and memory", select], caption, charts, folded("The figures", () => figuresTable(sweep, view)));
}

function opPage(view, linkTo) {
  const { op } = view;
  const cases = filtered(op, view);
  const sweeps = sweepsOf(cases);
  const sweep = sweeps.find(({ label }) => label === view.sweep) ?? sweeps[0];
  const hidden = tally(resultsOf(op.cases[view.deviceIndex])).failed - tally(resultsOf(cases)).failed;
  const showAll = element("a", { href: linkTo({ dtype: "", grad: "" }) }, "Show all");
  const command = element("code", `popcorn fill ${op.name}`);
  return [
    element("h1", op.name, " ", element("small", op.family)),
    op.doc && element("p.lead", op.doc.split("`").map((part, place) => (place % 2 ? element("code", part) : part))),
    op.signature && element("div.definition", element("code.signature", op.signature), element("code.formula", op.formula)),
    op.note && element("p.notice", op.note),
    hidden > 0 && element("p.notice", `The filters hide ${counted(hidden, "failed case")}. `, showAll),
    !hasRecords(cases) && element("p.notice", `No records on ${view.device.name} under these filters. `, command, " measures."),
    coverageCard(cases),
    sweeps[0]?.measured > 0 && [
      sweepCard(sweeps, sweep, view, linkTo),
      regionsCard(sweeps, sweep, view, linkTo),
      rooflineCard(cases, view.device),
    ],
    problemCards(cases),
  ];
}
