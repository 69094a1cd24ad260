// Where each implementation wins: one row a sweep, and one cell a size.

function regionBlock(each, time) {
  const won = winner(each, time);
  const tokens = element("small", counted(each.tokens, "token"));
  if (!won) return element("span.region.hatched", tokens, " unmeasured");
  const gain = won.speedUp && won.impl !== REFERENCE && [" ", element("span.gain", factor(won.speedUp))];
  return element("span.region", { style: { "background-color": colourOf(won.impl) } }, tokens, " ", won.impl, gain);
}

function regionsCard(sweeps, chosen, view, linkTo) {
  const rows = sweeps.map((sweep) =>
    element(
      "a.sweep",
      { id: `sweep-${sweep.label}`, href: linkTo({ sweep: sweep.label }), ariaCurrent: String(sweep === chosen) },
      element("span.label", sweep.cases[0].model, " ", element("small", callLabel(sweep.cases[0]))),
      element("span.strip", sweep.cases.map((each) => regionBlock(each, view.time))),
    ),
  );
  const caption = `The least ${TIMES.get(view.time)} among those that no check rules out, and its speed-up over torch.`;
  return card("regions", "Who wins where", `${caption} Choose a row to chart it.`, rows);
}
