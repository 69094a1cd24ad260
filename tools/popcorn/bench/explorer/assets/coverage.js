// What passed, and what did not and why.

const PROBLEMS = [
  ["failed", "Failed", "A failure blocks the calls nearest to it; a breach of contract blocks every call."],
  ["stale", "Stale", "Measured, but the code has changed since."],
  ["unmeasured", "Unmeasured", "Planned, but without a result on this device."],
  ["unsupported", "Unsupported", "Planned, but outside the implementation's declared limits."],
];

const badge = (state, text) => element(`span.badge.${state}`, text);

function badges(counts) {
  return STATES.filter((state) => counts[state]).map((state) => badge(state, `${whole(counts[state])} ${state}`));
}

function stateBar(counts) {
  const states = STATES.filter((state) => counts[state]);
  const title = states.map((state) => `${whole(counts[state])} ${state}`).join(", ");
  const parts = states.map((state) => element(`span.${state}`, { style: { "flex-grow": counts[state] } }));
  return element("span.bar", { title }, parts);
}

function coverageCard(cases) {
  const tiles = byImpl(resultsOf(cases)).map(([impl, results]) => {
    const counts = tally(results);
    return element("div.tile", implName(impl), stateBar(counts), element("div.badges", badges(counts)));
  });
  return element("div.tiles", { id: "coverage" }, tiles);
}

function problemGroup(members) {
  const { impl, reason, state } = members[0].result;
  const summary = [implName(impl), element("span.count", counted(members.length, "case")), element("span.reason", reason)];
  const rows = () => members.map(({ each, result }) => [each.size, callLabel(each), result.source ?? ""]);
  return folded(`${state}-${impl}-${reason}`, summary, () => table(["size", "call", "record"], rows()));
}

function problemCards(cases) {
  const everything = cases.flatMap((each) => each.results.map((result) => ({ each, result })));
  const byState = grouped(everything, ({ result }) => result.state);
  return PROBLEMS.filter(([state]) => byState.has(state)).map(([state, title, caption]) => {
    const groups = grouped(byState.get(state), ({ result }) => JSON.stringify([result.impl, result.reason]));
    const named = [title, " ", badge(state, whole(byState.get(state).length))];
    return card(state, named, caption, [...groups.values()].sort((a, b) => b.length - a.length).map(problemGroup));
  });
}
