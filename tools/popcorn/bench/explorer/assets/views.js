// The list of ops, the overview, and one op's page.

const hasRecords = (cases) => cases.some((each) => each.results.some((result) => result.source));

/** Where a search names implementations, only theirs are counted. */
const ownOf = (items, impls) => items.filter((item) => !impls.length || impls.includes(item.impl));

function opList({ ops, impls }, view, linkTo) {
  const stop = ops.includes(view.op) ? view.op : ops[0];
  const items = ops.map((op) => {
    const cases = filtered(op, view);
    const counts = tally(ownOf(resultsOf(cases), impls));
    const marks = ["failed", "stale"].filter((state) => counts[state]).map((s) => badge(s, `${counts[s]} ${s}`));
    const link = {
      id: `op-${op.name}`,
      href: linkTo({ op: op.name, sweep: op === view.op && view.sweep }),
      ariaCurrent: op === view.op ? "page" : "false",
      tabIndex: op === stop ? 0 : -1,
    };
    const note = hasRecords(cases) ? marks : element("small", "unmeasured");
    return element("li", element("a", link, element("span.name", op.name), note));
  });
  return items.length ? items : [element("li.empty", "No op matches.")];
}

const opLink = (op, linkTo) => element("a", { id: `row-${op.name}`, href: linkTo({ op: op.name }) }, op.name);

function overviewRow(op, impls, view, linkTo) {
  const cases = filtered(op, view);
  const counts = tally(ownOf(resultsOf(cases), impls));
  const wins = grouped(ownOf(cases.map((each) => winner(each, view.time)).filter(Boolean), impls), (won) => won.impl);
  const winners = [...wins].sort((a, b) => b[1].length - a[1].length);
  return [
    opLink(op, linkTo),
    op.family,
    stateBar(counts),
    element("div.badges", badges(counts)),
    element("div.badges", winners.map(([impl, won]) => element("span.wins", implName(impl), ` ${won.length}`))),
  ];
}

function overview(data, { ops, impls }, view, linkTo) {
  const byRecords = grouped(ops, (op) => hasRecords(filtered(op, view)));
  const [measured, unmeasured] = [byRecords.get(true) ?? [], byRecords.get(false) ?? []];
  const headers = ["op", "family", "cases", "", "sizes won"];
  const families = [...grouped(unmeasured, (op) => op.family)].map(([family, members]) => [
    family,
    element("div.links", members.map((op) => opLink(op, linkTo))),
  ]);
  const counting = impls.length > 0 && `The counts are those of ${impls.join(" and ")} alone.`;
  return [
    heading(view.device.name),
    element("p.lead", `${measured.length} of ${counted(ops.length, "op")} with records here. Popcorn ${data.version}.`),
    notices([...view.notices, ...data.warnings]),
    !view.query.trim() && runsCard(data, view, linkTo),
    measured.length > 0 && card("with-records", "Ops with records", counting, table(headers, measured.map((op) => overviewRow(op, impls, view, linkTo)))),
    unmeasured.length > 0 && card("without-records", "Unmeasured", "No record on this device under these filters.", table(["family", "ops"], families)),
  ];
}

function figuresAt(each, view) {
  const timed = timings(each);
  const reference = timed.find((result) => result.impl === REFERENCE);
  const rows = timed.map((result) => [
    implName(result.impl),
    reference ? element("strong.gain", factor(reference[view.time] / result[view.time])) : "",
    ...[...TIMES.keys()].map((time) => duration(result[time])),
    ...[result.peak, result.held].map((count) => (count === null ? "" : bytes(count))),
    element("small", result.objection ? `ruled out: ${result.objection}` : result.source),
  ]);
  const limit = each.bytes && view.device.rates ? `hardware limit ${duration(floorUs(each, view.device.rates))}` : "";
  const headers = ["implementation", "speed-up", ...TIMES.values(), "peak memory", "memory kept", "record"];
  return timed.length > 0 && [element("h3", each.size, " ", element("small", limit)), table(headers, rows)];
}

function figures(sweep, view) {
  const caption = element("p.caption", `A speed-up is over torch, in ${TIMES.get(view.time)}.`);
  const terms = glossary([...TIMES.values(), "memory kept"]);
  return element("div", caption, terms, sweep.cases.map((each) => figuresAt(each, view)));
}

function sweepCard(sweeps, sweep, view, linkTo) {
  const select = element("select", { id: "sweep", ariaLabel: "Sizes to chart" });
  settingSelect(select, asChoices(sweeps.map(({ label }) => label)), linkTo, sweep.label);
  const charts = element("div.pair", element("div.time", timeChart(sweep, view)), element("div.memory", memoryChart(sweep)));
  const barred = resultsOf(sweep.cases).some((result) => result.objection);
  const caption = barred && "A cross is ruled out, and the figures say why.";
  const terms = glossary([TIMES.get(view.time), "hardware limit", ...(barred ? ["ruled out"] : [])]);
  return card("sizes", ["Time and memory", select], caption, charts, terms, folded("figures", "The figures", () => figures(sweep, view)));
}

function opPage(view, linkTo) {
  const { op } = view;
  const cases = filtered(op, view);
  const sweeps = sweepsOf(cases);
  // Where a filter hides the chosen sweep, its sizes stay.
  const sameSizes = sweeps.find(({ cases: [first] }) => view.sweep?.startsWith(`${first.model} · `));
  const sweep = sweeps.find(({ label }) => label === view.sweep) ?? sameSizes ?? sweeps[0];
  const moved = view.sweep && sweep && sweep.label !== view.sweep;
  const hidden = tally(resultsOf(op.cases[view.deviceIndex])).failed - tally(resultsOf(cases)).failed;
  const showAll = element("a", { id: "show-all", href: linkTo({ dtype: "", grad: "" }) }, "Show all");
  const command = element("code", `popcorn fill ${op.name}`);
  return [
    heading(op.name, " ", element("small", op.family)),
    op.doc && element("p.lead", op.doc.split("`").map((part, place) => (place % 2 ? element("code", part) : part))),
    op.signature && element("div.definition", element("code.signature", op.signature), element("code.formula", op.formula)),
    notices([...view.notices, op.note, moved && `Nothing is timed at ${view.sweep} under these filters, so the charts show ${sweep.label}.`]),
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
