// The address's fragment holds the whole view, so that every op and filter has a link.

const byId = (id) => document.getElementById(id);
const settings = () => new URLSearchParams(location.hash.slice(1));

function linkTo(changes) {
  const next = settings();
  for (const [name, value] of Object.entries(changes)) value ? next.set(name, value) : next.delete(name);
  return `#${next}`;
}

/** A setting that this page's data does not have falls back to the first choice. */
function readView(data, filters) {
  const given = settings();
  const view = { sweep: given.get("sweep") };
  for (const [name, choices] of Object.entries(filters)) {
    view[name] = (choices.find(([value]) => value === given.get(name)) ?? choices[0])[0];
    byId(name).value = view[name];
  }
  const deviceIndex = data.devices.findIndex((device) => device.name === view.device);
  const op = data.ops.find((each) => each.name === given.get("op"));
  return { ...view, op, missingOp: !op && given.get("op"), deviceIndex, device: data.devices[deviceIndex] };
}

function start(data) {
  for (const op of data.ops) {
    const impls = distinct(resultsOf(op.cases.flat()).map((result) => result.impl));
    op.keywords = [op.name, op.family, ...impls].join(" ").toLowerCase();
  }
  const dtypes = distinct(data.ops.flatMap((op) => op.cases.flat().map((each) => each.dtype))).sort();
  const filters = {
    device: data.devices.map(({ name }) => [name, name]),
    dtype: [["", "all"], ...dtypes.map((dtype) => [dtype, dtype])],
    grad: [["", "all"], ...MODES],
    time: [...TIMES],
  };
  let shown;

  function draw() {
    const view = readView(data, filters);
    const ops = matching(data.ops, byId("search").value);
    const [focused, top] = [document.activeElement.id, scrollY];
    byId("ops").replaceChildren(...opList(ops, view, linkTo));
    byId("home").href = linkTo({ op: "", sweep: "" });
    document.title = `${view.op ? `${view.op.name} · ` : ""}Popcorn kernel explorer`;
    destroyCharts();
    const content = view.op ? opPage(view, linkTo) : overview(data, ops, view, linkTo);
    document.querySelector("main").replaceChildren(element("article", content));
    if (focused) byId(focused)?.focus({ preventScroll: true });
    scrollTo(0, view.op === shown ? top : 0);
    if (view.op !== shown) byId("ops").querySelector("[aria-current=page]")?.scrollIntoView({ block: "nearest", inline: "center" });
    shown = view.op;
  }

  for (const [name, choices] of Object.entries(filters)) {
    fillSelect(byId(name), choices).onchange = (event) => (location.hash = linkTo({ [name]: event.target.value }));
  }
  byId("search").oninput = draw;
  byId("search").onkeydown = (event) => event.key === "Enter" && byId("ops").querySelector("a")?.click();
  addEventListener("hashchange", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  draw();
}

loadData()
  .then(start)
  .catch((error) => {
    document.querySelector("main").replaceChildren(element("p.notice", `This page could not be shown: ${error}`));
    throw error;
  });
