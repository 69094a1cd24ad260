// Where each implementation wins: one strip a sweep, along a shared logarithmic axis of tokens.

const octave = (tokens) => Math.log2(Math.max(tokens, 1));

/** Runs of sizes with one winner. Each reaches halfway to its neighbour, as dispatch goes by the nearest size. */
function regionsOf(sweep, time) {
  const regions = [];
  sweep.cases.forEach((each, place) => {
    const won = winner(each, time);
    const [here, next] = [octave(each.tokens), sweep.cases[place + 1]];
    const end = next ? (here + octave(next.tokens)) / 2 : here + 1;
    if (!regions.length || regions.at(-1).impl !== won?.impl) {
      regions.push({ impl: won?.impl, start: regions.at(-1)?.end ?? here - 1, tokens: [], speedUps: [] });
    }
    const region = regions.at(-1);
    region.end = end;
    region.tokens.push(each.tokens);
    if (won?.speedUp && won.impl !== REFERENCE) region.speedUps.push(won.speedUp);
  });
  return regions;
}

function span(values, format) {
  return distinct([format(least(values)), format(most(values))]).join("–");
}

function regionBlock(region, position) {
  const name = region.impl ?? "unmeasured";
  const gain = region.speedUps.length ? `${span(region.speedUps, (value) => value.toFixed(1))}×` : "";
  const style = { left: `${position(region.start)}%`, right: `${100 - position(region.end)}%` };
  if (region.impl !== undefined) style["background-color"] = colourOf(region.impl);
  const title = `${name} at ${span(region.tokens, whole)} tokens${gain && `: ${gain} the reference's speed`}`;
  const selector = region.impl === undefined ? "span.region.hatched" : "span.region";
  return element(selector, { style, title }, name, " ", element("small", gain));
}

function regionsCard(sweeps, chosen, view, linkTo) {
  const tokens = sweeps.flatMap((sweep) => sweep.cases.map((each) => each.tokens));
  const [low, high] = [octave(least(tokens)) - 1, octave(most(tokens)) + 1];
  const position = (value) => (100 * (value - low)) / (high - low);
  const ticks = [];
  for (let power = 2 * Math.ceil((low + 0.5) / 2); power < high - 0.5; power += 2) {
    ticks.push(element("span.tick", { style: { left: `${position(power)}%` } }, tokenCount(2 ** power)));
  }
  const rows = sweeps.map((sweep) =>
    element(
      "a.sweep",
      { href: linkTo({ sweep: sweep.label }), ariaCurrent: String(sweep === chosen) },
      element("span.label", sweep.cases[0].model, " ", element("small", callLabel(sweep.cases[0]))),
      element("span.strip", regionsOf(sweep, view.time).map((region) => regionBlock(region, position))),
    ),
  );
  const axis = element("div.sweep.axis", element("span.label", element("small", "tokens")), element("span.strip", ticks));
  const caption = `The best measured ${TIMES.get(view.time)} among admitted implementations, and its speed-up over torch.`;
  return card("regions", "Who wins where", `${caption} Choose a row to chart it.`, axis, rows);
}
