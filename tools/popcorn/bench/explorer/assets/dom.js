// Elements and formats. Strings become text nodes, never markup. The files of this folder are joined into one module.

const byId = (id) => document.getElementById(id);

/** `element("td.number", {title}, "text", child)`. The properties are optional, and false or null children are skipped. */
function element(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  if (rest[0]?.constructor === Object) {
    const { style, ...properties } = rest.shift();
    Object.assign(made, properties);
    for (const [name, value] of Object.entries(style ?? {})) made.style.setProperty(name, value);
  }
  for (const child of rest.flat(Infinity)) if (child || child === 0) made.append(child);
  return made;
}

/** Each cell knows its header, which it shows where a narrow screen stacks the cells. */
function table(headers, rows) {
  const head = element("tr", headers.map((header) => element("th", header)));
  const body = rows.map((row) => element("tr", row.map((cell) => element("td", cell))));
  for (const row of body) for (const cell of row.cells) cell.dataset.header = headers[cell.cellIndex];
  return element("div.scrolls", element("table", element("thead", head), element("tbody", body)));
}

function card(id, title, caption, ...content) {
  return element("section.card", { id }, element("h2", title), caption && element("p.caption", caption), content);
}

const notices = (texts) => texts.filter(Boolean).map((text) => element("p.notice", text));
const heading = (...content) => element("h1", { id: "heading", tabIndex: -1 }, content);

/** A `details` whose content is built when it first opens. Its summary has the `id`, and can `unfold` it at once. */
function folded(id, summary, content) {
  const fill = () => made.children.length === 1 && made.append(content());
  const unfold = () => {
    fill();
    made.open = true;
  };
  const made = element("details", element("summary", { id, unfold }, summary));
  made.addEventListener("toggle", fill);
  return made;
}

const asChoices = (values) => values.map((value) => [value, value]);

/** Choosing changes the address's setting that is named by the select's id. */
function settingSelect(select, choices, linkTo, chosen) {
  select.replaceChildren(...choices.map(([value, label]) => new Option(label, value, false, value === chosen)));
  select.addEventListener("change", () => (location.hash = linkTo({ [select.id]: select.value })));
  return select;
}

const TERMS = new Map([
  ["runs", "Popcorn's choice in eager mode, if that library is installed. It also weighs memory, and distrusts a narrow win."],
  ["stock", "The op in plain PyTorch, named torch here. A model's own code may be slower, or faster where this is a Python loop."],
  ["GPU time + waiting", "The GPU's work, plus its wait for Python, of which a large training step hides most. Popcorn ranks by this."],
  ["wall time", "From the call to its finished result."],
  ["GPU time", "The time in which the device works."],
  ["hardware limit", "The least time in which the device could move the data and do the matrix products."],
  ["memory kept", "What is still in use after the forward: its results, and what a backward needs."],
  ["ruled out", "It was timed, but Popcorn will not choose it: a check failed or is missing, or it has a known fault."],
]);

function glossary(terms) {
  return element("dl.terms", terms.map((term) => element("div", element("dt", term), " ", element("dd", TERMS.get(term)))));
}

const digits = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumSignificantDigits: 3 });
const factor = (value) => `${value.toFixed(value < 10 ? 2 : 1)}×`;
const whole = (value) => value.toLocaleString("en");
const tokenCount = (count) => (count && count % 1024 === 0 ? `${whole(count / 1024)}k` : whole(count));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function inUnits(value, base, units) {
  const step = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(value) / Math.log(base) + 1e-9)));
  return `${digits(value / base ** step)} ${units[step]}`;
}

const duration = (us) => inUnits(us, 1000, ["µs", "ms", "s"]);
const bytes = (count) => inUnits(count, 1000, ["B", "kB", "MB", "GB", "TB"]);
const byteRate = (perUs) => inUnits(perUs, 1000, ["MB/s", "GB/s", "TB/s"]);
const flopRate = (perUs) => inUnits(perUs, 1000, ["MFLOP/s", "GFLOP/s", "TFLOP/s"]);

const COLOURS = new Map(
  Object.entries({
    torch: "#6b7280", popcorn: "#d9730d", inductor: "#2f6fde", liger: "#12936a", quack: "#9350d6", fla: "#0e8fa8",
    "fla:recurrent": "#5560b8", unsloth: "#6d8f12", fa4: "#cf3f8d", fa3: "#96613a", cudnn: "#a88600",
  }),
);

function colourOf(impl) {
  // The golden angle keeps each new hue far from those before it.
  if (!COLOURS.has(impl)) COLOURS.set(impl, `hsl(${Math.round((COLOURS.size * 137.5) % 360)}, 55%, 42%)`);
  return COLOURS.get(impl);
}

const implName = (impl) => element("span.impl", { style: { "--colour": colourOf(impl) } }, impl);
